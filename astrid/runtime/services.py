"""What all the agents of one session share, wired up in one place."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from astrid.config.layers import Config
from astrid.config.settings import Settings
from astrid.config.trust import Project
from astrid.context.briefing import Briefing
from astrid.context.instructions import Instructions
from astrid.context.spark import SparkFiles
from astrid.core.errors import UsageError
from astrid.core.messages import Usage
from astrid.guard.boundary import Boundary
from astrid.guard.policy import Policy
from astrid.guard.repository import current_branch
from astrid.guard.rules import Rule
from astrid.providers.keys import secret_variables
from astrid.runtime.approvals import Approvals
from astrid.runtime.journal import Journal
from astrid.runtime.options import Options
from astrid.store.log import Log

VERDICTS = ("allow", "ask", "deny")


@dataclass
class Services:
    home: Path
    workspace: Path
    spill: Path
    settings: Settings
    environment: dict[str, str]  # for the model's commands
    journal: Journal
    approvals: Approvals
    policy: Policy
    briefing: Briefing
    usage: Usage = field(default_factory=Usage)
    priced_usd: float = 0.0  # counts on where one unknown price has made the total unknown

    @classmethod
    def make(cls, options: Options, project: Project, config: Config, log: Log) -> "Services":
        """Reads files and runs git, so call it in a thread."""
        home, workspace, settings = log.database.home, options.workspace, config.settings
        spill = log.folder / "spill"
        boundary = Boundary(workspace, added_folders(settings, workspace), (spill,), home)
        policy = Policy(boundary, *parse_rules(config))
        instructions = Instructions(home, workspace, policy.may_read, settings.limits.instruction_bytes)
        briefing = Briefing(workspace, settings.system_prompt, SparkFiles(home, project, settings.spark), instructions)
        secret = secret_variables(settings)
        environment = {name: value for name, value in os.environ.items() if name not in secret}
        journal = Journal(log, current_branch(workspace))
        approvals = Approvals(journal, options.attended)
        return cls(home, workspace, spill, settings, environment, journal, approvals, policy, briefing)


def parse_rules(config: Config) -> list[list[Rule]]:
    """The allow, ask and deny rules. One that is malformed stops everything: running without it is not safe."""

    def parse(text: str, source: str, verdict: str) -> Rule:
        try:
            return Rule.parse(text)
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
