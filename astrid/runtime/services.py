"""What all the agents of one session share, wired up in one place."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from astrid.config.layers import Config
from astrid.config.settings import Settings
from astrid.config.trust import Project
from astrid.context.roster import Roster
from astrid.context.spark import SparkFiles
from astrid.core.errors import UsageError
from astrid.core.events import MAIN
from astrid.guard.audit import Audit
from astrid.guard.boundary import Boundary
from astrid.guard.policy import Policy
from astrid.guard.redaction import Redactor, secret_values
from astrid.guard.repository import current_branch
from astrid.guard.rules import TOOLS, Rule
from astrid.guard.sandbox import Sandbox
from astrid.providers.keys import secret_variables
from astrid.runtime.approvals import Approvals
from astrid.runtime.budget import Spending
from astrid.runtime.grants import Grants
from astrid.runtime.journal import Journal
from astrid.runtime.models import Models
from astrid.runtime.options import Options
from astrid.runtime.results import Results
from astrid.store.checkpoints import Checkpoints
from astrid.store.log import Log

VERDICTS = ("allow", "ask", "deny")


class Services:
    """Making them reads files and runs git, so do that in a thread."""

    def __init__(self, options: Options, project: Project, config: Config, log: Log) -> None:
        self.config = config
        self.settings = settings = config.settings
        self.home = home = log.database.home
        self.workspace = workspace = options.workspace
        self.spill = log.folder / "spill"
        self.turn = 0  # the id of the user's latest message, under which checkpoints are filed
        self.journal = journal = Journal(log, current_branch(workspace))
        self.approvals = Approvals(journal, options.attended)
        self.spending = Spending(settings.budget, journal)
        self.audit = Audit(home, log.id, workspace)

        added = added_folders(settings, workspace)
        self.boundary = boundary = Boundary(workspace, added, (self.spill,), home)
        self.checkpoints = Checkpoints(
            home,
            workspace,
            log.id,
            settings.checkpoints,
            lambda path: boundary.classify(path) == "secret",
            added,
            journal.warn_once,
        )
        allow, ask, deny = parse_rules(config)
        self.policy = policy = Policy(boundary, allow, ask, deny, self.checkpoints.holds)
        self.grants = Grants(home, workspace, policy, partial(journal.record, MAIN))

        key_names = secret_variables(settings)
        keys = [os.environ[name] for name in key_names if name in os.environ]
        self.redactor = Redactor([*keys, *secret_values(os.environ)], settings.redact)
        self.results = Results(self.redactor, boundary, self.spill, settings.limits)
        environment = {name: value for name, value in os.environ.items() if name not in key_names}
        self.sandbox = Sandbox(workspace, boundary, home, log.folder, settings.sandbox, environment, policy.may_reveal)

        self.project = project
        self.spark = SparkFiles(home, project, settings.spark)
        self.roster = Roster(home, project, settings, TOOLS)
        self.models = Models(settings, home)

    def refresh(self, warn: Callable[[str], None]) -> None:
        """Read the files that are watched. Blocks."""
        self.spark.refresh(warn)
        self.roster.refresh(warn)

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as closing:  # each of them, whatever the others raise
            closing.callback(self.journal.log.release)
            for part in (self.journal.log.database, self.audit, self.checkpoints, self.sandbox, self.models):
                closing.push_async_callback(part.close)


def parse_rules(config: Config) -> list[list[Rule]]:
    """The allow, ask and deny rules. One that is malformed stops everything: running without it is not safe."""

    def parse(text: str, source: str, verdict: str) -> Rule:
        try:
            return Rule.parse(text, source)
        except ValueError as error:
            raise UsageError(f"{source}: `permissions.{verdict}`: {error}") from error

    return [
        [
            parse(text, source, verdict)
            for source, values in config.layers.items()
            for text in values.get(("permissions", verdict), ())
        ]
        for verdict in VERDICTS
    ]


def added_folders(settings: Settings, workspace: Path) -> tuple[Path, ...]:
    folders = tuple((workspace / os.path.expanduser(name)).resolve() for name in settings.add_dirs)
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder. Check --add-dir and the `add_dirs` setting.")
    return folders
