"""Lays out a home and a project that record.py recorded."""

import hashlib
import json
import os
import sqlite3
import stat
import subprocess
from contextlib import closing
from pathlib import Path

RECORDED_IN = Path("/tmp/astrid-stored")
# The project before the first turn: each path's mode in octal, and its text.
START = {
    ".astrid": ["40755", ""],
    ".astrid/config.toml": ["100644", 'permissions.allow = ["bash(make all)"]\n'],
    "app.py": ["100644", 'print("helo")\n'],
    "notes.txt": ["100644", "notes\n"],
    "old": ["40755", ""],
    "old/a.txt": ["100644", "old\n"],
    "private": ["40755", ""],
    "private/b.txt": ["100644", "private\n"],
    "run.sh": ["100644", "echo run\n"],
}


def snapshot(folder):
    """Everything in a folder but git's own, in the form of START."""
    found = {}
    for path in sorted(folder.rglob("*")):
        if ".git" not in path.parts:
            text = os.readlink(path) if path.is_symlink() else path.read_text() if path.is_file() else ""
            found[str(path.relative_to(folder))] = [f"{path.lstat().st_mode:o}", text]
    return found


def put(path, octal, text):
    mode = int(octal, 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISLNK(mode):
        path.symlink_to(text)
        return
    if stat.S_ISDIR(mode):
        path.mkdir(exist_ok=True)
    else:
        path.write_text(text)
    path.chmod(stat.S_IMODE(mode))


def commit_start(project):
    for name, (mode, text) in START.items():
        put(project / name, mode, text)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-qb", "main"], ["add", "."], [*author, "commit", "-qm", "start"]):
        subprocess.run(["git", *command], cwd=project, check=True)


def lay_out(release, top):
    """Fill `top`/home and `top`/project as if that release had run there. Returns the last request that it sent.

    The audit log is signed, so it alone still names the folder of the recording.
    """
    source, project = Path(__file__).parent / release, top / "project"

    def here(text):
        keys = (hashlib.sha256(bytes(place / "project")).hexdigest()[:16] for place in (RECORDED_IN, top))
        return text.replace(str(RECORDED_IN), str(top)).replace(*keys)

    commit_start(project)
    subprocess.run(["git", "rm", "-rq", "."], cwd=project, check=True)
    subprocess.run(["git", "reset", "-q"], cwd=project, check=True)
    for name, (mode, text) in json.loads((source / "files.json").read_text()).items():
        path = top / here(name)
        if path.suffix == ".db":
            with closing(sqlite3.connect(path)) as db:
                db.executescript(here((source / text).read_text()))
                if path.name == "checkpoints.db":  # or they would expire as the recording ages
                    db.executescript("UPDATE steps SET time = strftime('%s'); UPDATE swept SET time = strftime('%s')")
        else:
            put(path, mode, text if path.name == "log.jsonl" else here(text))
    return json.loads(here((source / "request.json").read_text()))
