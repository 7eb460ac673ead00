"""Records the home that a released astrid writes, by running it against the scripted model.

    python -m tests.stored.record CHECKOUT tests/stored/COMMIT

CHECKOUT holds that release's source. The result is text: each database as SQL, and every other file in files.json.
The audit log's key in there was made for the recording and signs nothing else.
"""

import json
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from tests.stored.layout import RECORDED_IN, commit_start, snapshot
from tests.support.model import Call, ModelServer, Say


def bash(command, **more):
    return Call("bash", command=command, **more)


def write(path, content):
    return Call("write_file", file_path=path, content=content)


TURNS = {
    "fix the greeting": [
        Say("", Call("read_file", file_path="app.py")),
        Say("", Call("edit_file", file_path="app.py", old_string="helo", new_string="hello")),
        Say("", write("lib/new.py", "NEW = 1\n"), Call("memory", action="remember", text="The walrus owns app.py.")),
        Say("Fixed."),
    ],
    "tidy up": [
        Say("", bash("mkdir -p out/deep && echo made > out/deep/a.txt && echo more >> app.py && ln -s app.py link")),
        Say("", bash("rm notes.txt && rm -r old && chmod 755 run.sh && chmod 700 private")),
        Say("Tidied."),
    ],
    "a wrong turn": [Say("", bash("echo wrong > app.py && echo wrong > wrong.txt")), Say("Done.")],
    "run the job": [
        Say("", bash("echo built > job.txt", background=True)),
        Say("", Call("job_wait", id=1)),
        Say("Built."),
    ],
    "hand it over": [
        Say("", Call("task", description="write the docs", prompt="Write docs.md.")),
        Say("", write("docs.md", "# docs\n")),
        Say("Written."),
        Say("The sub-agent wrote it."),
    ],
}
ACCEPT_TRUST = """
from pathlib import Path
from astrid.config.home import astrid_home
from astrid.config.trust import Project
Project(Path.cwd(), astrid_home()).accept()
"""


def work(checkout, server):
    project = RECORDED_IN / "project"
    environment = {
        "HOME": str(RECORDED_IN / "home"),
        "PATH": "/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "PYTHONPATH": str(checkout),
        "PYTHONDONTWRITEBYTECODE": "1",
        "ANTHROPIC_API_KEY": server.key,
        "ANTHROPIC_BASE_URL": server.url,
        "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
    }

    def python(*words):
        subprocess.run([sys.executable, *words], cwd=project, env=environment, stdin=subprocess.DEVNULL, check=True)

    def astrid(*words):
        python("-m", "astrid", *words)

    (RECORDED_IN / "home").mkdir()
    commit_start(project)
    python("-c", ACCEPT_TRUST)
    for number, (prompt, steps) in enumerate(TURNS.items()):
        server.script(*steps)
        astrid(*["-c"] * bool(number), "--mode", "autonomous", "-p", prompt)
        if prompt == "a wrong turn":
            astrid("rewind", "--yes")
    for grant in ("bash(make lint) session", "bash(make test) workspace", "bash(make docs) always"):
        astrid("-c", "-p", f"/permissions allow {grant}")
    astrid("schedule", "add", "nightly", "look around", "--cron", "0 3 * * *", "--timezone", "UTC")


def literal(value):
    if isinstance(value, bytes):
        is_text = value.isascii() and value.decode().isprintable()
        return f"CAST({literal(value.decode())} AS BLOB)" if is_text or value[:2] == b'{"' else f"x'{value.hex()}'"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def dump(path):
    """Unlike SQLite's own dump, this leaves paths and events readable."""
    with closing(sqlite3.connect(path)) as db:
        for name in ("auto_vacuum", "journal_mode", "user_version"):
            yield f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};"
        yield "BEGIN;"
        schema = "SELECT type, name, sql FROM sqlite_schema WHERE sql NOT NULL AND name NOT GLOB 'words_*'"
        for kind, name, sql in db.execute(schema).fetchall():
            if name == "sqlite_sequence":  # SQLite makes and fills it
                continue
            yield f"{sql};"
            into, columns = ("words (rowid, title, text)", "rowid, *") if name == "words" else (name, "*")
            for row in db.execute(f"SELECT {columns} FROM {name}") if kind == "table" else ():
                yield f"INSERT INTO {into} VALUES ({', '.join(map(literal, row))});"
        yield "COMMIT;"


def main(checkout, target):
    os.umask(0o022)
    RECORDED_IN.mkdir()
    try:
        with ModelServer() as server:
            work(checkout.resolve(), server)
        target.mkdir(exist_ok=True)
        databases = {}
        for path in sorted(RECORDED_IN.rglob("*.db")):
            (target / f"{path.stem}.sql").write_text("\n".join(dump(path)) + "\n")
            databases[str(path.relative_to(RECORDED_IN))] = [f"{stat.S_IFREG | 0o644:o}", f"{path.stem}.sql"]
            path.unlink()
        (target / "files.json").write_text(json.dumps(snapshot(RECORDED_IN) | databases, indent=1) + "\n")
        (target / "request.json").write_text(json.dumps(server.requests[-1].body, indent=1) + "\n")
    finally:
        shutil.rmtree(RECORDED_IN)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
