"""`astrid [PROMPT]`: from flags to a front end."""

import asyncio
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, HelpFormatter, Namespace
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn, get_args

from astrid import __version__
from astrid.host.client import LocalHost, flag_rules, with_flag_files
from astrid.protocol.effects import Mode
from astrid.protocol.errors import DemoChosen, UsageError
from astrid.protocol.messages import Effort
from astrid.protocol.requests import SessionOptions
from astrid.protocol.text import valid
from astrid.util.console import complain, has_terminal, say, workspace


class ChatFlag(NamedTuple):
    """argparse parses these, and typer shows them in `astrid --help` and completes them."""

    names: str
    help: str
    value: str | tuple[str, ...] = ""  # its value's placeholder or choices; empty if it takes none
    parsing: Mapping[str, Any] = {}  # more arguments for `add_argument`


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < 1e15:
            raise ArgumentTypeError(f"{text} is not a number above zero")
        return kind(text)

    return number


def _branch_name(text: str) -> str:
    if len(text) > 60 or not re.fullmatch(r"\w+([./-]\w+)*", text) or text.endswith(".lock") or text == "HEAD":
        raise ArgumentTypeError(f"{text!r} cannot name a branch. Use up to 60 letters and digits, as in fix-login")
    return text


_REPEATED = {"action": "append"}
FLAGS = (
    ChatFlag("-p --print", "Run headless on PROMPT, standard input or both."),
    ChatFlag("-d --detach", "Run PROMPT in the background, and print the session's id."),
    ChatFlag("--remote", "Send PROMPT and the workspace to the cluster, and print the session's id."),
    ChatFlag("--prompts", "With --remote: start a session for each line of this file.", "FILE"),
    ChatFlag("--output-format", "With --print (default: text).", ("text", "json", "stream-json")),
    ChatFlag("--input-format", "With --print: stream-json takes a message a line.", ("text", "stream-json")),
    ChatFlag("--json-schema", "With --print: answer in JSON that fits this schema.", "JSON|FILE"),
    ChatFlag("--plain", "Use plain lines, for screen readers and simple terminals."),
    ChatFlag("-c --continue", "Resume this folder's latest session.", parsing={"dest": "latest"}),
    ChatFlag("-r --resume", "Resume a session by its id or title, or pick one.", "[ID]", {"nargs": "?", "const": ""}),
    ChatFlag("--fork", "Go on in a copy of the resumed session."),
    ChatFlag("-m --model", "Such as anthropic/claude-opus-5-6 or ollama/qwen3.", "PROVIDER/ID"),
    ChatFlag("--effort", "How hard the model thinks.", get_args(Effort)),
    ChatFlag("--append-system-prompt", "Add this to the system prompt.", "TEXT", _REPEATED),
    ChatFlag("--settings", "More settings, as in config.toml or Claude Code's settings.json.", "FILE|JSON"),
    ChatFlag("--mcp-config", "More MCP servers, as in .mcp.json.", "FILE|JSON", _REPEATED),
    ChatFlag("--agent", "Run a named agent as the main one.", "NAME"),
    ChatFlag("--worktree", "Work in a new git worktree, apart from your files."),
    ChatFlag("--worktree-name", "Work in this worktree, on a branch of that name.", "NAME", {"type": _branch_name}),
    ChatFlag("--until", "Go on until this command passes, such as 'pytest -q'.", "COMMAND", _REPEATED),
    ChatFlag("--attempts", "Have N agents try the task, and apply the best.", "N", {"type": _positive(int)}),
    ChatFlag("--attempt-model", "A model for the attempts, which take them in turn.", "PROVIDER/ID", _REPEATED),
    ChatFlag("--mode", "What runs unasked (default: safe).", get_args(Mode)),
    ChatFlag("--allow", "Allow for this run, such as 'bash(pytest *)'.", "RULE", _REPEATED),
    ChatFlag("--deny", "Refuse for this run, such as 'bash(git push *)'.", "RULE", _REPEATED),
    ChatFlag("--add-dir", "Treat another folder as part of the workspace.", "FOLDER", _REPEATED),
    ChatFlag("--no-sandbox", "Run commands directly, with all your rights."),
    ChatFlag("--unrestricted", "No sandbox and no approvals, for a throwaway container."),
    ChatFlag("--trust", "Trust the project's configuration for this run."),
    ChatFlag("--max-turns", "Stop a turn after N model calls.", "N", {"type": _positive(int)}),
    ChatFlag("--max-budget-usd", "Stop once the session has cost this much.", "USD", {"type": _positive(float)}),
    ChatFlag("--version", "Print the version.", parsing={"action": "version", "version": f"astrid {__version__}"}),
)


class _ChatParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `astrid --help`.")


def parse(words: list[str]) -> Namespace:
    # It prints no help, but without a width it would measure the terminal for each flag.
    parser = _ChatParser(prog="astrid", add_help=False, formatter_class=partial(HelpFormatter, width=80))
    parser.add_argument("prompt", nargs="?")
    parser.add_argument("-h", "--help", action="store_true")
    for flag in FLAGS:
        kind: dict[str, Any] = {} if flag.value else {"action": "store_true"}
        if isinstance(flag.value, tuple):
            kind["choices"] = flag.value
        parser.add_argument(*flag.names.split(), **{**kind, **flag.parsing})
    if "--json" in words[: words.index("--") if "--" in words else None]:  # argparse would take it for --json-schema
        parser.error("for JSON, use --output-format json")
    given = parser.parse_args(words)
    if given.latest and given.resume is not None:
        parser.error("argument -r/--resume: not allowed with argument -c/--continue")
    if given.prompts is not None and not given.remote:
        parser.error("argument --prompts: needs --remote")
    return given


def run(given: Namespace) -> int:
    if given.fork and not (given.latest or given.resume):
        raise UsageError("--fork needs a session to copy. Add --continue or --resume ID.")
    branch = given.worktree_name or ""
    options = SessionOptions(
        workspace(),
        _flags(given),
        given.resume or None,
        given.latest,
        given.fork,
        given.trust,
        attended=not given.print,
        interactive=not (given.print or given.detach or given.remote),
        agent=given.agent,
        worktree=branch.replace("/", "-") or (f"main-{os.urandom(3).hex()}" if given.worktree else None),
        branch=branch,
        unrestricted=given.unrestricted,
        until=tuple(given.until or ()),
        attempts=given.attempts or len(given.attempt_model or ()),
    )
    options, warnings = with_flag_files(options, given.settings, given.mcp_config or [])
    for warning in warnings:
        complain(warning)
    if given.remote:
        from astrid.frontends.cli import remote

        return remote.run(options, given)
    if given.print and given.detach:
        raise UsageError("--print waits for the answer, and --detach does not. Use `astrid sessions wait` after -d.")
    if given.resume == "" and (given.print or given.detach):
        flag = "--print" if given.print else "--detach"
        raise UsageError(f"With {flag}, --resume needs an id. `astrid sessions list` shows them.")
    if given.print:
        return _run_headless(options, given)
    for name in ("output_format", "input_format", "json_schema"):
        if getattr(given, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} is for headless runs. Add --print.")
    _require_utf8([*(given.allow or ()), *(given.deny or ()), *(given.add_dir or ())])
    from astrid.frontends.cli.terminal import Terminal

    if given.detach:
        from astrid.frontends.cli.headless import whole_prompt

        prompt, terminal = given.prompt or whole_prompt(None, options), Terminal(plain=True)
        return terminal.run(lambda: terminal.start_detached(options, prompt))
    _require_terminal()
    terminal = Terminal(_wants_plain(given.plain))
    try:
        return terminal.run(lambda: terminal.chat(options, given.prompt, pick_session=given.resume == ""))
    except DemoChosen:
        return play_demo(given.plain)


def attach(session: str | None, plain: bool) -> int:
    """Without a session, show the dashboard."""
    from astrid.frontends.cli.terminal import Terminal

    if session is None and (_wants_plain(plain) or not has_terminal()):
        from astrid.frontends.overview import overview_text

        say(asyncio.run(overview_text()))
        return 0
    _require_terminal()
    terminal = Terminal(_wants_plain(plain))
    return terminal.run(lambda: terminal.dashboard(workspace()) if session is None else terminal.attach(session))


def _run_headless(options: SessionOptions, given: Namespace) -> int:
    from astrid.frontends.cli.headless import HeadlessRun

    client = LocalHost().connect("headless", history="none")
    try:
        headless = HeadlessRun(client, given.output_format or "text", given.input_format == "stream-json")
        return headless.run(options, given.prompt, given.json_schema)
    finally:
        for note in asyncio.run(client.close()):
            complain(note)


def _require_utf8(values: list[str]) -> None:
    """They go to the host's process as JSON, where any other byte would be replaced, and so name another path."""
    for text in values:
        if valid(text) != text:
            raise UsageError(f"{text} has a byte that is not UTF-8. Write ? for it in a rule, or link to the folder.")


def _require_terminal() -> None:
    if not has_terminal():
        raise UsageError("There is no terminal to draw on. To run without one, use `astrid --print PROMPT`.")


def _wants_plain(flag: bool) -> bool:
    return flag or os.environ.get("TERM") == "dumb"


def play_demo(plain: bool) -> int:
    from astrid.frontends.cli.terminal import show
    from astrid.frontends.demo import PROMPT, demo_project, narrate

    watched, plain, code = has_terminal(), _wants_plain(plain), 0
    with demo_project(watched and not plain) as (client, options):  # the hints name keys that only the full screen has
        if watched:
            ending = asyncio.run(show(client, options, PROMPT, plain, pick_session=False))
            code = ending if isinstance(ending, int) else 0
        else:
            asyncio.run(narrate(client, options))
    say("That was a scripted demo, and its files are gone.\nTo work with a real model, run `astrid` in a project.")
    return code


def _flags(given: Namespace) -> dict[str, Any]:
    def stated(**settings: Any) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if value}

    rules = {"allow": given.allow, "deny": given.deny}
    return stated(
        model=given.model,
        effort=given.effort,
        mode=given.mode,
        append_system_prompt="\n\n".join(given.append_system_prompt or ()),
        add_dirs=given.add_dir,
        sandbox={"enabled": False} if given.no_sandbox else None,
        permissions={verdict: flag_rules(texts, verdict) for verdict, texts in rules.items() if texts},
        limits=stated(steps=given.max_turns),
        goals=stated(attempt_models=given.attempt_model),
        budget=stated(session_usd=given.max_budget_usd),
    )
