"""A throw-away home and project, with the installed command pointed at the local model server."""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.forked import SERVERS
from tests.support.model import ModelServer


@dataclass
class Place:
    project: Path
    environment: dict
    server: ModelServer

    def start(self, *arguments, **streams):
        """In a test, it comes from a fork server."""
        streams = {"stdin": subprocess.DEVNULL} | streams
        return SERVERS.start(*arguments, cwd=self.project, env=self.environment, **streams)

    def astrid(self, *arguments):
        with self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            output, errors = process.communicate()
        if process.returncode:
            raise RuntimeError(f"astrid {' '.join(arguments)}: exit {process.returncode}: {errors}")
        return output


@contextlib.contextmanager
def scratch(config=""):
    with tempfile.TemporaryDirectory() as folder, ModelServer() as server:
        home, project = Path(folder, "home"), Path(folder, "project")
        (home / ".astrid").mkdir(parents=True)
        (home / ".astrid/config.toml").write_text(config)
        project.mkdir()
        environment = {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "ANTHROPIC_API_KEY": server.key,
            "ANTHROPIC_BASE_URL": server.url,
        }
        yield Place(project, environment, server)


def resident_mb(process_id):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process_id)])) / 1000


def processes_in(folder, known=()):
    """The ids of the live processes that work in this folder or are known, and of their descendants. Linux only."""
    found, parents = set(), {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            pid, (state, parent, *_) = int(process.name), (process / "stat").read_bytes().rpartition(b")")[2].split()
            if state != b"Z" and pid != os.getpid():
                parents[pid] = int(parent)
                if pid in known or (process / "cwd").readlink().is_relative_to(folder):
                    found.add(pid)
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found
