"""Reads one skill or Markdown command, and fills in its text."""

import re
import shlex
from pathlib import Path

from msgspec import Struct

from astrid.guard.claude_rules import allowed_by_skill
from astrid.plugins.markdown_files import MarkdownFolder, parse_front_matter
from astrid.protocol.errors import UsageError
from astrid.protocol.text import printable
from astrid.util.patterns import lazy_pattern

_NAME = lazy_pattern(r"[a-z][\w:-]{0,99}", re.ASCII)
_SUPPORTED = ("name", "description", "when-to-use", "argument-hint", "disable-model-invocation", "user-invocable")
_INFORMATIONAL = ("license", "metadata", "version", "author", "compatibility", "tags", "category")
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# The command in !`...`, or the lines of a block that opens with ```!
COMMAND = lazy_pattern(
    r"(?<!\S)(?:!`|```![ \t]*\n)((?<=`)[^`\n]+(?=`)|(?<=\n)(?s:.+?)(?=\n[ \t]*```))(?:`|\n[ \t]*```)"
)
_PLACEHOLDER = lazy_pattern(r"\$(?:ARGUMENTS\[(\d{1,3})\]|(\d)(?!\w|[.,]\d)|ARGUMENTS\b|\{(CLAUDE_\w+)\})")
_FROM_ZERO = lazy_pattern(r"\$(?:0(?!\w|[.,]\d)|ARGUMENTS\[)")


class Skill(Struct, frozen=True):
    name: str
    path: Path
    folder: Path | None  # resolved. None for a Markdown command
    description: str
    hint: str
    body: str
    for_model: bool
    for_user: bool
    ignored: tuple[str, ...]  # fields that have no effect here
    allowed: tuple[str, ...]  # allow rules
    model: str
    project: Path  # the folder whose configuration holds it, or else the one where astrid started


def read_skill(path: Path, text: str, home: Path, source: MarkdownFolder, project: Path) -> Skill:
    written, body = parse_front_matter(source.filled(text), path, home)
    command_folder = None if source.kind != "commands" else path.parent if path == source.folder else source.folder
    fields = {key.lower().replace("_", "-"): value for key, value in written.items()}
    if not body:
        raise UsageError(f"{path}: it has no instructions. Write them below the front matter.")

    def flag(key: str, default: bool) -> bool:
        if (word := str(fields.get(key) or default).lower()) not in _BOOLEANS:
            raise UsageError(f"{path}: `{key}`: write true or false.")
        return _BOOLEANS[word]

    if command_folder:
        names = [":".join(path.relative_to(command_folder).with_suffix("").parts)]
    else:
        names = [_line(fields.get("name", "")), path.parent.name]
    spellings = (re.sub(r"[ .]+", "-", name.lower()) for name in names)
    if not (name := next(filter(_NAME.fullmatch, spellings), None)):
        raise UsageError(f"{path}: its name must be a letter and up to 99 ASCII letters, digits, - and _. Rename it.")
    description = fields.get("description") or body.partition("\n")[0].lstrip("# ")
    hint = fields.get("argument-hint", "")
    powers = () if source.from_capsule else ("allowed-tools", "model")  # a capsule may not act outside its sandbox
    tools, model = (_line(fields.get(key, "")) if powers else "" for key in ("allowed-tools", "model"))
    tools = tools.replace("${CLAUDE_SKILL_DIR}", str(path.parent.resolve()))
    rules = allowed_by_skill(tools.replace("${CLAUDE_PROJECT_DIR}", str(project)))
    return Skill(
        source.prefix + name.removeprefix(source.prefix),
        path,
        None if command_folder else path.parent.resolve(),
        _line([description, fields.get("when-to-use", "")]),
        f"[{_line(hint)}]" if isinstance(hint, list) else _line(hint),  # YAML takes `[file]` for a list
        body,
        for_model=not flag("disable-model-invocation", False) and not command_folder,
        for_user=flag("user-invocable", True),
        ignored=tuple(key for key in fields if key not in (*_SUPPORTED, *_INFORMATIONAL, *powers)),
        allowed=tuple(rules.values.get(("permissions", "allow"), ())),
        model="" if model.lower() == "inherit" else model,
        project=project,
    )


def _line(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {_line(inner)}" for key, inner in value.items()]
    text = " ".join(map(_line, value)) if isinstance(value, list) else str(value)
    return printable(" ".join(text.split()))


def expand(skill: Skill, arguments: str, project: Path, session: str) -> tuple[str, list[str]]:
    """Its text with the arguments filled in, and the shell commands whose output the text refers to.

    It takes one pass, so that nothing in the arguments is mistaken for a placeholder or a command.
    """
    variables = {
        "CLAUDE_SKILL_DIR": skill.folder or skill.path.parent,
        "CLAUDE_PROJECT_DIR": project,
        "CLAUDE_SESSION_ID": session,
    }
    try:
        words = shlex.split(arguments)
    except ValueError:  # an apostrophe
        words = arguments.split()
    first = 0 if _FROM_ZERO.search(skill.body) else 1  # versions of Claude Code count from 0 or from 1
    unused = set(range(len(words)))

    def value(found: re.Match[str]) -> str:
        if found[3]:
            return str(variables.get(found[3], found[0]))
        if not (number := found[1] or found[2]):
            unused.clear()
            return arguments
        unused.discard(index := int(number) - first)
        return words[index] if index < len(words) else found[0]

    pieces = [_PLACEHOLDER.sub(value, piece) for piece in COMMAND.split(skill.body)]
    commands = pieces[1::2]
    pieces[1::2] = [f"[the output of `{command.strip()}`]" for command in commands]
    head = f"This skill's files are in {skill.folder}.\n\n" if skill.folder else ""
    tail = f"\n\nARGUMENTS: {arguments}" if unused else ""
    return head + "".join(pieces) + tail, list(dict.fromkeys(commands))
