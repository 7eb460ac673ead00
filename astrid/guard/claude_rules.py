"""Translates Claude Code's permission rules into astrid's."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from astrid.config.home import claude_home
from astrid.config.layers import Key
from astrid.config.trust import ClaudeSettingsFile, Project
from astrid.guard.patterns import escape_path
from astrid.guard.rules import Rule
from astrid.guard.tool_names import CLAUDE_TOOLS
from astrid.protocol.errors import UsageError
from astrid.util.patterns import lazy_pattern

VERDICTS = ("allow", "ask", "deny")
_RULE_SYNTAX = lazy_pattern(r"((?i:mcp__)[^()]*[^()\s]|[\w*-]+)\s*(?:\((.*)\))?", re.DOTALL)
_LISTED_RULE = lazy_pattern(r"[\w*-]++(?:\((?:[^()]|\([^()]*+\))*+\)?)?")
_TOOLS = {name.lower(): tools for name, tools in CLAUDE_TOOLS.items()} | {
    "read": ("read_file", "grep", "outline"),
    "edit": ("edit_file", "write_file", "edit_notebook"),
    "notebookedit": ("edit_notebook",),
    "websearch": ("web_search",),
}
_PATH_KINDS = dict.fromkeys(("read", "glob", "grep", "ls"), "read")
_PATH_KINDS |= dict.fromkeys(("edit", "write", "multiedit", "notebookedit"), "write")
# These turn hooks, plugins and MCP servers on or off. Each feature reads its own from Claude Code's settings files.
SWITCHES = (
    "disableAllHooks",
    "enabledPlugins",
    "disabledMcpjsonServers",
    "enabledMcpjsonServers",
    "enableAllProjectMcpServers",
)
_READ_KEYS = ("permissions", "hooks", "$schema", *SWITCHES)
_GLOB_ALTERNATIVES = lazy_pattern(r"(?<!\\)(?:\[[^\]/]+\]|\{[^}/]*,[^}/]*\})")


class TranslatedSettings(Struct):
    values: dict[Key, Any] = field(default_factory=dict)  # a layer of settings
    warnings: list[str] = field(default_factory=list)  # about deny and ask rules that could not be kept as written
    unused: list[str] = field(default_factory=list)  # about ignored settings that would only have allowed more
    ignored: list[str] = field(default_factory=list)  # the same, each in a word or two

    def add(self, key: Key, items: list[str]) -> None:
        if items:
            self.values[key] = list(dict.fromkeys([*self.values.get(key, ()), *items]))


def translate(file: ClaudeSettingsFile, project: Project) -> TranslatedSettings:
    result = TranslatedSettings(warnings=[f"{file.problem} It is left out."] if file.problem else [])
    permissions = file.values.get("permissions") or {}
    if not isinstance(permissions, dict):
        raise UsageError(f"{file.path}: `permissions` must be an object with lists named allow, ask and deny.")
    permissions = {key.lower(): value for key, value in permissions.items()}
    for verdict in VERDICTS if project.trusts(file.path) or not file.from_project else ("ask", "deny"):
        for text in _texts(permissions.get(verdict)):
            _add_rule(result, text, verdict, file)
    for name in _texts(permissions.get("additionaldirectories")):
        if file.from_project:
            result.ignored.append("additionalDirectories")
            result.unused.append(f"{file.path}: the folder {name} is not added, as a project may not widen the reach.")
        elif os.path.isdir(project.root / os.path.expanduser(name)):
            result.add(("add_dirs",), [name])
        else:
            result.unused.append(f"{file.path}: the folder {name} is not added, as it does not exist.")
    others = [key for key in file.values if key not in _READ_KEYS]
    others += [f"permissions.{key}" for key in permissions if key not in (*VERDICTS, "additionaldirectories")]
    result.ignored += others
    if others:
        result.unused.append(f"{file.path}: no effect here: {', '.join(others)}.")
    return result


def from_flag(text: str, verdict: str) -> list[str]:
    """astrid's rules for one given to `--allow` or `--deny`. Claude Code's start with a capital."""
    result = TranslatedSettings()
    if text[:1].isupper():
        _add_rule(result, text.strip(), verdict, ClaudeSettingsFile(Path(), True, {}))
    return list(result.values.get(("permissions", verdict), [text]))


def allowed_by_skill(written: object) -> TranslatedSettings:
    """For `allowed-tools`, which is a list or a text with commas or spaces between its rules."""
    result = TranslatedSettings()
    for text in _LISTED_RULE.findall(" ".join(_texts(written))):
        _add_rule(result, text, "allow", ClaudeSettingsFile(Path(), True, {}))
    return result


def _texts(value: object) -> list[str]:
    return [str(item).strip() for item in (value if isinstance(value, list) else [value]) if item]


def _add_rule(result: TranslatedSettings, text: str, verdict: str, file: ClaudeSettingsFile) -> None:
    form = _RULE_SYNTAX.fullmatch(text)
    tool, pattern = (form[1], (form[2] or "").strip()) if form else (text.partition("(")[0], None)
    rules = [] if pattern is None else list(_equivalent_rules(tool, pattern, verdict != "allow", file))
    if rules and all(map(_is_rule, rules)):
        result.add(("permissions", verdict), rules)
        return
    named = f"{file.path}: the {verdict} rule {text} cannot be translated"
    if verdict == "allow":
        result.unused.append(f"{named}, so it allows nothing.")
        result.ignored.append(text)
    elif broader := _broader_rules(tool, pattern or "", file):
        result.add(("permissions", "ask"), broader)
        result.warnings.append(f"{named}, so astrid asks before {', '.join(broader)}.")
    else:
        result.warnings.append(f"{named}, and has no effect.")


def _equivalent_rules(tool: str, pattern: str, restricts: bool, file: ClaudeSettingsFile) -> Iterator[str]:
    name = tool.lower()
    if not pattern or (pattern == "*" and name not in _PATH_KINDS):
        if name.startswith("mcp__"):
            yield tool if "__" in tool[5:] or tool.endswith("*") else f"{tool}__*"
        elif name == "*" and restricts:
            yield name
        else:
            yield from _TOOLS.get(name, ())
    elif name == "bash":
        yield f"bash({pattern})"
        if restricts and re.search(r"\W:\*$", pattern):  # `rm -rf /:*` also means every path that starts so
            yield f"bash({pattern[:-2]}*)"
    elif name == "webfetch" and pattern.lower().startswith("domain:"):
        yield f"host({pattern.partition(':')[2].strip()})"
    elif name in _PATH_KINDS and not _GLOB_ALTERNATIVES.search(pattern) and not pattern.startswith("!"):
        yield f"{_PATH_KINDS[name]}({_path(pattern, restricts, file)})"


def _path(pattern: str, restricts: bool, file: ClaudeSettingsFile) -> str:
    """Claude Code's path patterns follow .gitignore, where a bare name matches at any depth."""
    if pattern.startswith("//"):
        return pattern[1:]
    if pattern.startswith("/"):
        return ("." if file.from_project else escape_path(str(claude_home()))) + pattern
    if pattern.startswith(("~", "..")) or pattern == ".":
        return pattern
    name = pattern.removeprefix("./") if restricts else pattern
    if "/" not in name:
        return name if restricts else f"**/{name}"  # astrid's deny and ask rules already read it so
    return f"**/{name}" if restricts and "/" not in name.removesuffix("/**").rstrip("/") else name


def _broader_rules(tool: str, pattern: str, file: ClaudeSettingsFile) -> list[str]:
    """Rules that cover at least as much as one that has no translation."""
    if tool.lower() in _PATH_KINDS and pattern.startswith("!"):
        return []  # an exception to another rule, which then applies without it
    # Whatever matches a pipeline also runs its first command.
    part = re.split(r"[;|&<>]", pattern)[0].strip() if tool.lower() == "bash" else _GLOB_ALTERNATIVES.sub("*", pattern)
    choices = (list(_equivalent_rules(tool, looser, True, file)) for looser in (part, ""))
    return next((rules for rules in choices if rules and all(map(_is_rule, rules))), [])


def _is_rule(text: str) -> bool:
    try:
        Rule.parse(text)
    except ValueError:
        return False
    return True
