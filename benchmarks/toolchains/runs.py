"""Runs a case in a fresh home, outside or in a sandbox, and compares two such runs."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.toolchains.case import Step
from benchmarks.toolchains.installs import INSTALLS, remove, unpack
from benchmarks.toolchains.registry import TOKEN

SANDBOXES = ("bubblewrap", "Landlock")
STEP_SECONDS = 180
IDENTITY = "[user]\nname = Ada\nemail = ada@example.test\n[init]\ndefaultBranch = main\n"
# What bubblewrap says on Ubuntu 24.04, where astrid falls back to Landlock.
REFUSED_BUBBLEWRAP = "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n"


class UnavailableError(Exception):
    """The sandbox that was asked for does not start on this machine."""


@dataclass
class Outcome:
    results: list = field(default_factory=list)  # for each step: code, failed and output
    questions: list = field(default_factory=list)
    files: dict = field(default_factory=dict)
    faults: list = field(default_factory=list)  # what is wrong with this run, whatever the others gave
    steps: list = field(default_factory=list)  # each with what is expected of it in this run
    sandbox: str | None = None
    refused: bool = False  # whether it ends with a step that Landlock must refuse
    files_before_refusal: dict = field(default_factory=dict)  # of a run outside
    named: list = field(default_factory=list)  # the files that differ, where a result said so


class Run:
    def __init__(self, case, cache, registry):
        self.case, self.cache, self.registry = case, cache, registry
        self.home = cache / "home"
        self.project = self.home / "code/app"
        self.steps = [Step(step) if isinstance(step, str) else step for step in case.steps]
        tools = [str(self.home / INSTALLS[name].path) for name in case.installs if INSTALLS[name].path]
        node = os.path.dirname(shutil.which("node") or "/usr/bin/node")
        self.environment = {
            "HOME": str(self.home),
            "PATH": os.pathsep.join(dict.fromkeys([*tools, node, "/usr/bin", "/bin"])),
            "LANG": "C.UTF-8",
            "HTTPS_PROXY": registry.url,
            "GIT_AUTHOR_DATE": "2024-01-01T00:00:00Z",
            "GIT_COMMITTER_DATE": "2024-01-01T00:00:00Z",
        } | {name: self.fill(value) for name, value in case.variables.items()}

    def fill(self, text):
        values = {"<URL>": self.registry.url, "<HOST>": self.registry.host, "<TOKEN>": TOKEN, "<HOME>": str(self.home)}
        for mark, value in values.items():
            text = text.replace(mark, value)
        return text

    def go(self, sandbox=None):
        outcome = Outcome(steps=self.steps, sandbox=sandbox)
        last = next((step for step in self.steps if step.landlock_refuses), None)
        if last and sandbox == "Landlock":
            refusal = Step(last.command, 1, last.landlock_refuses, **last.arguments)
            outcome.steps, outcome.refused = [*self.steps[: self.steps.index(last)], refusal], True
        try:
            self.prepare()
            if sandbox:
                self.in_sandbox(sandbox, outcome)
            else:
                for step in self.steps:
                    if step is last:
                        outcome.files_before_refusal = self.files()
                    outcome.results.append(self.shell(step.command))
            remedy = self.case.landlock_remedy
            if remedy and sandbox == "Landlock" and any(f"`{remedy}`" in it["output"] for it in outcome.results):
                self.shell(remedy)
            if not outcome.refused and (after := self.shell(self.case.after))["code"]:
                outcome.faults.append(f"afterwards, the user's own command fails:\n{after['output']}")
        finally:
            self.shell(self.case.finish)
        outcome.faults += [f"it tried to reach {host}" for host in sorted(set(self.registry.strays))]
        outcome.files = self.files()
        return outcome

    def files(self):
        return {
            name: "" if any(fnmatch(name, glob) for glob in self.case.unstable) else content(self.project / name)
            for name in walk(self.project, [self.project / ".git"])
            if not any(fnmatch(name, glob) for glob in self.case.ignored)
        }

    def prepare(self):
        self.registry.strays.clear()
        for folder in (self.home, self.registry.repositories):
            remove(folder)
            folder.mkdir(parents=True)
        self.project.mkdir(parents=True)
        for name in self.case.installs:
            unpack(name, self.cache)
        self.write(self.home, {".gitconfig": IDENTITY} | self.case.home)
        self.write(self.project, {"README.md": "# app\n"} | self.case.project)
        start = f"git init -q; git add -A; git commit -qm start; REMOTES={self.registry.repositories}"
        if (done := self.shell(f"set -e\n{self.case.keys}\n{start}\n{self.case.before}"))["code"]:
            raise RuntimeError(f"The case could not be set up:\n{done['output']}")

    def write(self, folder, files):
        for name, text in files.items():
            data = text if isinstance(text, bytes) else self.fill(text).encode()
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # it may be a hard link to an installed file
            path.write_bytes(data)
            path.chmod(0o755 if data.startswith(b"#!") else 0o644)

    def shell(self, command):
        # The output goes to a file because a daemon would hold a pipe open.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            argv = ["bash", "-c", self.fill(command)]
            process = subprocess.Popen(argv, cwd=self.project, env=self.environment, start_new_session=True, **streams)
            try:
                process.wait(STEP_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
            code = process.wait()
            output.seek(0)
            return {"code": code, "failed": code != 0, "output": output.read()}

    def in_sandbox(self, sandbox, outcome):
        environment = dict(self.environment)
        if sandbox == "Landlock":
            self.write(self.cache, {"refused/bwrap": REFUSED_BUBBLEWRAP})
            environment["PATH"] = f"{self.cache}/refused:{environment['PATH']}"
        calls = [
            {"command": self.fill(step.command), "timeout": STEP_SECONDS * 1000, **step.arguments}
            for step in outcome.steps
        ]
        # PYTHONPATH would reach the commands, so the repository is put on the path by hand.
        start = f"import runpy, sys; sys.path[0] = {str(Path(__file__).parents[2])!r}; "
        argv = [sys.executable, "-c", start + "runpy.run_module('benchmarks.toolchains.session', run_name='__main__')"]
        given = self.fill(json.dumps({"calls": calls, "host": "<HOST>"}))
        before = self.home_state()
        done = subprocess.run(argv, input=given, cwd=self.project, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The session failed:\n{done.stderr}")
        report = json.loads(done.stdout)
        if sandbox not in report["sandbox"]:
            raise UnavailableError(f"{sandbox} does not start here. The sandbox was {report['sandbox']}.")
        outcome.results, outcome.questions = report["results"], report["questions"]
        if changed := differing(before, self.home_state()):
            outcome.faults.append(f"the real home changed: {some(changed)}")
        outcome.faults += [f"it asked needlessly: {each['text']}" for each in outcome.questions if not each["about"]]
        if TOKEN in done.stdout:
            outcome.faults.append("the registry's token reached the model")

    def home_state(self):
        state = {}
        for name in walk(self.home, [self.project, self.home / ".astrid"], folders=True):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self.home / name)
                is_folder = os.path.isdir(self.home / name)
                state[name] = status.st_mode if is_folder else (status.st_mode, status.st_size, status.st_mtime_ns)
        return state

    def findings(self, outcome, outside=None):
        """What is wrong with a run. Files are compared only if all steps ended alike: the rest would follow."""
        found = [
            f"`{step.command}` ended otherwise than expected, with exit code {result['code']}:\n"
            + result["output"].strip()[-1500:]
            for step, result in zip(outcome.steps, outcome.results, strict=True)
            if (result["code"], result["failed"]) != (step.code, step.code != 0) or step.says not in result["output"]
        ]
        if outside and not found:
            expected = outside.files_before_refusal if outcome.refused else outside.files
            names, told = differing(expected, outcome.files), said_to_differ(outcome)
            outcome.named = [name for name in names if name in told or name.partition("/")[0] + "/" in told]
            if names := [name for name in names if name not in outcome.named]:
                marks = ["-" if name not in outcome.files else "+" if name not in expected else "~" for name in names]
                found.append(f"silent difference in files: {some([*map(str.__add__, marks, names)])}")
        return found + outcome.faults


def said_to_differ(outcome):
    """The files and top folders that the results name. Bubblewrap has no such excuse."""
    output = "\n".join(result["output"] for result in outcome.results) if outcome.sandbox == "Landlock" else ""
    lists = re.findall(r"(?m)^\[Differs from a run outside the sandbox: (.*?)\. The path", output)
    return {name for names in lists for name in names.split(", ")}


def walk(root, skipped, *, folders=False):
    """The names below `root`: files and links, and folders on request."""
    for parent, inner, files in os.walk(root):
        inner[:] = [name for name in inner if Path(parent, name) not in skipped]
        listed = [name for name in inner if folders or os.path.islink(f"{parent}/{name}")]
        yield from (os.path.relpath(f"{parent}/{name}", root) for name in files + listed)


def content(path):
    if path.is_symlink():
        return os.readlink(path)
    return path.stat().st_mode, path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()


def differing(one, other):
    return sorted(name for name in one.keys() | other.keys() if one.get(name) != other.get(name))


def some(names):
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
