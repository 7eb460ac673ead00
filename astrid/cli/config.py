"""`astrid config`."""

import contextlib
import json
from argparse import ArgumentParser, Namespace

from astrid.cli.console import complain, table, workspace
from astrid.config.home import astrid_home
from astrid.context.spark import FILE_NAME, read_spark
from astrid.core.errors import MissingKeyError
from astrid.providers.connect import connect
from astrid.runtime.opening import configure
from astrid.runtime.options import Options
from astrid.runtime.services import added_folders, parse_rules


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="as if the project's configuration were trusted")


def run(given: Namespace) -> int:
    home = astrid_home()
    project, config = configure(Options(workspace(), trust=given.trust), home)
    parse_rules(config)
    if config.settings.model:
        with contextlib.suppress(MissingKeyError):
            connect(config.settings.model, config.settings, home)
    added_folders(config.settings, project.root)
    for path in (home / FILE_NAME, project.folder / FILE_NAME):
        read_spark(path)
    rows = [(".".join(key), _shown(value), config.origin(key)) for key, value in config.values().items()]
    table([("setting", "value", "from"), *rows])
    for warning in config.warnings:
        complain(warning)
    return 0


def _shown(value: object) -> str:
    if isinstance(value, str) and len(value) > 60:
        value = value[:59] + "…"
    return "-" if value is None else json.dumps(value, ensure_ascii=False)
