"""The system prompt. A new prefix holds it whole, and a part that changes later is sent as a notice."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

from astrid.guard.repository import git
from astrid.protocol.effects import Mode
from astrid.protocol.messages import Message, Notice, Prefix
from astrid.protocol.text import readable, valid
from astrid.runtime.context import AgentContext
from astrid.runtime.conversation import INSTRUCTIONS
from astrid.runtime.plugin import Plugin, Warn

MODES: dict[Mode, str] = {
    "plan": "Read and search only. Edits and commands that change anything are refused, so propose a plan.",
    "safe": "The user is asked before each edit and each command that can change something.",
    "guided": "Edits and commands in the workspace run unasked. The user is asked for anything beyond it.",
    "autonomous": "Nearly everything runs unasked, and the user may be away. Decide for yourself, with care.",
}
UNRESTRICTED = "There is no sandbox, so `access` is not needed, and nobody is asked. Decide for yourself, with care."
WITHDRAWN = "What this source said before no longer applies."


def read_prompt(name: str, beside: str = __file__) -> str:
    """A Markdown file from the `prompts` folder beside a module."""
    return (Path(beside).with_name("prompts") / f"{name}.md").read_text(encoding="utf-8").strip()


class SystemPrompt:
    """Its methods read files, so call them in a thread."""

    def __init__(self, agent: AgentContext) -> None:
        self._agent, self._plugins = agent, agent.session.plugins(Plugin)

    def updates(self, warn: Warn) -> list[Prefix] | list[Notice]:
        """What brings the history up to date: a new prefix for a new model, or else a notice for each changed part."""
        conversation = self._agent.conversation
        if conversation.history.prefix.model != self._agent.serving.name:
            return [self.prefix(conversation.portable(), warn)]
        sent = conversation.prompt_parts
        latest = dict.fromkeys(sent, WITHDRAWN) | self._parts(warn)
        changed = ((source, text) for source, text in latest.items() if sent.get(source) != text)
        return [Notice(source, text, authority=True, verbatim=True) for source, text in changed]

    def prefix(self, carried: tuple[Message, ...], warn: Warn = lambda _: None) -> Prefix:
        agent = self._agent
        agent.tool_context.model = agent.serving.name
        with ThreadPoolExecutor(1) as pool:  # git runs while the rest is worked out
            facts = pool.submit(workspace_facts, agent.tool_context.root)
            parts, tools = self._parts(warn), agent.tools.listed
        sections = [
            agent.session.settings.system_prompt or read_prompt("system"),
            read_prompt("workspace").format_map(facts.result()),
            *parts.values(),
            *(plugin.fixed_prompt(agent) for plugin in self._plugins),
        ]
        system = valid("\n\n".join(filter(None, sections)).rstrip())
        return Prefix(agent.serving.name, system, tools, carried, parts)

    def _parts(self, warn: Warn) -> dict[str, str]:
        """The parts that can change in the course of a session, as they are now."""
        agent, mode = self._agent, self._agent.mode
        unrestricted = agent.session.options.unrestricted and mode != "plan"
        parts = {
            "date": f"Today is {date.today()}.",
            "mode": UNRESTRICTED if unrestricted else f"The mode is `{mode}`. {MODES[mode]}",
        }
        for file, text in agent.instructions.read(warn).items():
            parts[valid(f"{INSTRUCTIONS}{file}")] = valid(f"# Instructions in {file}\n{text}")
        for plugin in self._plugins:
            plugin.prompt(agent, parts, warn)
        parts["appended"] = valid(agent.session.settings.append_system_prompt)
        return {source: text for source, text in parts.items() if text}


CHANGES_SHOWN = 15
BUILD_FILES = {
    "Cargo.toml": "cargo build, cargo test",
    "go.mod": "go build ./..., go test ./...",
    "pom.xml": "mvn test",
    "gradlew": "./gradlew test",
    "CMakeLists.txt": "cmake, ctest",
    "Gemfile": "bundle exec rake",
    "mix.exs": "mix test",
    "Package.swift": "swift test",
    "justfile": "just --list",
    "tox.ini": "tox",
    "pytest.ini": "pytest",
}
PYTHON_RUNNERS = {"uv.lock": "uv run ", "poetry.lock": "poetry run ", ".venv": ".venv/bin/"}
NODE_RUNNERS = {"pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn", "bun.lock": "bun"}
TASKS = ("build", "test", "check", "lint", "typecheck")


def workspace_facts(root: Path) -> dict[str, str]:
    """The facts about a workspace that save a model its first few calls."""
    system = os.uname()
    return {
        "name": root.name,
        "root": str(root),
        "system": f"{'macOS' if system.sysname == 'Darwin' else system.sysname} {system.machine}",
        "build": "; ".join(f"{', '.join(some)} ({file})" for file, some in build_commands(root).items()) or "not known",
        "git": _git_state(root),
    }


def _git_state(root: Path) -> str:
    with ThreadPoolExecutor(1) as pool:
        log = pool.submit(git, root, "log", "-3", "--format=%h %<(72,trunc)%s")
        status = git(root, "status", "--short", "--branch", "--ignore-submodules=all", reads_files=True)
    if status is None:
        return "none found"
    branch, *changes = status.splitlines()
    lines = [f"{branch.removeprefix('## ')}, {len(changes)} changed", *changes[:CHANGES_SHOWN]]
    if commits := log.result():
        lines += ["Latest commits:", *map(str.rstrip, commits.splitlines())]
    return "\n".join(lines)


def build_commands(root: Path) -> dict[str, list[str]]:
    """The commands that build and check the project, by the file that tells of them."""

    def first(choices: dict[str, str], default: str) -> str:
        return next((value for name, value in choices.items() if (root / name).exists()), default)

    found = {name: commands.split(", ") for name, commands in BUILD_FILES.items() if (root / name).exists()}
    if pyproject := _start_of(root / "pyproject.toml"):
        tools = [first(PYTHON_RUNNERS, "") + tool for tool in ("pytest", "ruff", "mypy") if tool in pyproject]
        found["pyproject.toml"] = tools or ["Python"]
    makefile = _start_of(root / "Makefile")
    if targets := [f"make {task}" for task in TASKS if re.search(f"(?m)^{task}:", makefile)]:
        found["Makefile"] = targets
    if scripts := _node_scripts(root / "package.json"):
        found["package.json"] = [f"{first(NODE_RUNNERS, 'npm')} run {script}" for script in scripts]
    return found


def _node_scripts(package: Path) -> list[str]:
    try:
        scripts = json.loads(_start_of(package))["scripts"]
        return [task for task in TASKS if task in scripts]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def _start_of(path: Path) -> str:
    if not path.is_file() or not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        return readable(file.read(256 * 1024))
