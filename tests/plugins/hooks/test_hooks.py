import asyncio
import json
import os
import shlex
import subprocess
import sys
import threading
import venv
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from astrid.config.trust import Project
from astrid.guard.sandbox.bubblewrap import Bubblewrap
from astrid.guard.sandbox.plan import UnavailableError
from astrid.protocol.events import Approval, Remark
from astrid.protocol.messages import Notice, ToolResult
from tests.support.model import Call, Say
from tests.support.sandboxed import put

WRITE = Call("write_file", file_path="a.txt", content="one\n")
READ = Call("read_file", file_path="README.md")
BLOCK = "echo not that >&2; exit 2"


def reply(**specific):
    return f"echo {shlex.quote(json.dumps({'hookSpecificOutput': specific}))}"


def hook(command, matcher="", **more):
    return {"command": command, "matcher": matcher, **more}


@pytest.fixture
def log(project):
    """A hook that keeps what it is sent, and a way to read that."""
    path = project / "heard"
    return hook(f'echo "$(cat)" >> {path}'), lambda: [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def run(start, server):
    async def run(hooks, *calls, mode="guided", answers=(), **settings):
        agent = await start(hooks=hooks, mode=mode, **settings)
        agent.answers += answers
        server.script(Say("", *calls), Say("done"))
        await agent.turn()
        return agent

    return run


async def test_every_event_is_sent_in_claudes_shape(start, server, project, log):
    events = "SessionStart UserPromptSubmit PreToolUse PermissionRequest Notification PostToolUse PostToolUseFailure "
    events += "SubagentStart SubagentStop Stop PreCompact PostCompact SessionEnd"
    agent = await start(hooks={event: [log[0]] for event in events.split()})
    agent.answers += ["once"]
    task = Call("task", description="look", prompt="look")
    server.script(Say("", WRITE, Call("read_file", file_path="none")), Say("", task), Say("seen"), Say("done"))
    await agent.turn("hello")
    with open(next(it for it in log[1]() if it["hook_event_name"] == "Stop")["transcript_path"]) as transcript:
        assert json.loads(transcript.readlines()[-1])["message"]["content"] == [{"type": "text", "text": "done"}]
    server.script(Say("A summary."))
    await agent.command("/compact")
    await agent.session.wait()
    await agent.session.close()
    first = {it["hook_event_name"]: it for it in reversed(log[1]())}
    assert first.keys() == set(events.split())
    before = first["PreToolUse"]
    assert (before["session_id"], before["cwd"]) == (agent.session.id, str(project))
    assert (before["tool_name"], before["permission_mode"]) == ("Write", "default")
    assert before["tool_input"] == {"file_path": str(project / "a.txt"), "content": "one\n"}
    assert first["PostToolUse"]["tool_response"]["filePath"] == str(project / "a.txt")
    assert first["UserPromptSubmit"]["prompt"] == "hello"
    assert first["SubagentStop"]["last_assistant_message"] == "seen"
    assert (first["PostCompact"]["trigger"], first["PostCompact"]["compact_summary"]) == ("manual", "A summary.")


def patch(body):
    return Call("apply_patch", input=f"*** Begin Patch\n*** Add File: fine\n+x\n{body}\n*** End Patch")


async def test_no_way_of_editing_dodges_a_hook_for_edit_and_write(run, project):
    change = {"old_string": "sample", "new_string": "x"}
    calls = [
        Call("edit_file", file_path="./README.md", **change),
        Call("edit_file", file_path="README.md", edits=[change]),
        Call("use_tool", name="write_file", arguments={"file_path": "README.md", "content": ""}),
        patch("*** Update File: README.md\n@@\n-# sample\n+x"),
        patch("*** Delete File: README.md"),
        patch("*** Update File: fine\n*** Move to: README.md"),
    ]
    guard = f"""if grep -qF '"file_path": "{project}/README.md"'; then {BLOCK}; fi"""
    agent = await run({"PreToolUse": [hook(guard, "Edit|Write")]}, READ, *calls, WRITE)
    assert agent.statuses == ["ok", *["denied"] * len(calls), "ok"]
    assert "not that" in agent.events(ToolResult)[1].content


@pytest.mark.parametrize(
    ("matcher", "status"), [("Read", "denied"), ("read_file", "denied"), ("^Re", "denied"), ("Rea", "ok")]
)
async def test_matchers_hold_for_calls_that_could_start_early(run, matcher, status):
    assert (await run({"PreToolUse": [hook(BLOCK, matcher)]}, READ, READ)).statuses == [status] * 2


@pytest.mark.parametrize(
    "allowing",
    [
        {"PreToolUse": [hook(reply(permissionDecision="allow"))]},
        {"PermissionRequest": [hook(reply(decision={"behavior": "allow"}))]},
    ],
)
async def test_a_hook_spares_a_question_but_lifts_no_limit(run, home, allowing):
    others = [Call("write_file", file_path=name, content="") for name in ("denied", "asked", ".astrid/x")]
    rules = {"deny": ["write(denied)"], "ask": ["write(asked)"]}
    agent = await run(allowing, WRITE, *others, mode="safe", permissions=rules, attended=False)
    assert agent.statuses == ["ok", "denied", "denied", "denied"]
    assert f'"by":"{next(iter(allowing))} hook' in (home / ".astrid/audit/log.jsonl").read_text()
    assert (await run(allowing, WRITE, mode="plan")).statuses == ["denied"]


async def test_a_hook_can_ask_and_a_denial_beats_an_allowance(run):
    agent = await run({"PreToolUse": [hook(reply(permissionDecision="ask"))]}, READ, answers=["once"])
    assert (agent.statuses, len(agent.events(Approval))) == (["ok"], 1)
    both = {"PreToolUse": [hook(BLOCK), hook(reply(permissionDecision="allow"))]}
    assert (await run(both, READ)).statuses == ["denied"]


@pytest.mark.parametrize(("target", "status"), [("b.txt", "ok"), ("denied", "denied")])
async def test_a_rewritten_call_is_judged_anew(run, project, target, status):
    rewrite = reply(permissionDecision="allow", updatedInput={"file_path": target, "content": "two"})
    agent = await run({"PreToolUse": [hook(rewrite)]}, WRITE, permissions={"deny": ["write(denied)"]})
    assert agent.statuses == [status]
    assert [(project / "a.txt").exists(), (project / target).exists()] == [False, status == "ok"]


@pytest.mark.parametrize("broken", [hook("exit 1"), hook("sleep 30", timeout=0.05), hook("echo {")])
async def test_a_guard_that_fails_leaves_the_call_to_the_user(run, broken):
    hooks = {"PreToolUse": [broken, hook(reply(permissionDecision="allow"))]}
    agent = await run(hooks, READ, WRITE, mode="safe", answers=["once", None])
    assert agent.statuses == ["ok", "denied"]
    for approval in agent.events(Approval):
        assert broken["command"] in approval.reasons[0] and approval.scopes == ("once",)


@pytest.mark.parametrize(
    ("entry", "options", "status"),
    [
        ({}, {"attended": False, "mode": "safe"}, "denied"),
        ({}, {"unrestricted": True}, "denied"),
        ({"fail_closed": True}, {}, "denied"),
        ({"onFailure": "block"}, {}, "denied"),
        ({"fail_closed": False}, {}, "ok"),
        ({"onFailure": "continue"}, {}, "ok"),
    ],
)
async def test_a_guard_that_fails_blocks_where_nobody_is_asked_unless_it_may_fail(run, entry, options, status):
    agent = await run({"PreToolUse": [hook("exit 1", **entry)]}, WRITE, **options)
    assert agent.statuses == [status] and "--" not in agent.events(ToolResult)[0].content
    assert any("`exit 1` failed" in remark.text for remark in agent.events(Remark))


@pytest.mark.parametrize(
    "guard",
    [
        hook("./missing.sh"),
        hook("./README.md"),
        hook("kill -9 $$"),
        hook("python3 -m missing_guard"),
        hook("missing", args=[]),
        hook("true", novelty=1),
        hook("true", onFailure="blok"),
        hook("true", shell="fish"),
        {"type": "prompt", "prompt": "Is it safe?"},
    ],
)
async def test_a_guard_that_cannot_run_or_be_understood_blocks_what_it_matches(run, guard):
    agent = await run({"PreToolUse": [guard | {"matcher": "Write"}]}, WRITE, READ)
    assert agent.statuses == ["denied", "ok"]
    assert len(agent.events(Remark)) == 1


@pytest.mark.parametrize("hooks", [{"PreToolUse": [hook("true", "(")]}, {"pre_tool_use": [hook("true")]}])
async def test_a_guard_with_a_broken_matcher_or_event_blocks_every_call(run, hooks):
    assert (await run(hooks, READ)).statuses == ["denied"]


async def test_a_guard_can_block_a_goals_command_but_not_rewrite_it(start, server, project):
    server.respond = Say("done")
    meddling = hook(reply(updatedInput={"command": "false"}, additionalContext="Hello"), "Bash")
    guard = hook(f"if grep -q forbidden; then {BLOCK}; fi", "Bash")
    hooks = {"PreToolUse": [meddling, guard]}
    outcome = await (await start(hooks=hooks, until=("true",))).turn()
    assert outcome.goal.met and outcome.steps == 1
    outcome = await (await start(hooks=hooks, until=("touch forbidden",))).turn()
    assert outcome.exit_code == 3 and "not that" in outcome.reason and not (project / "forbidden").exists()


async def test_args_reach_the_program_without_a_shell(run, project):
    guard = hook(
        "sh", args=["-c", 'echo "$0" "$1" >&2; exit 2', "${CLAUDE_PROJECT_DIR}/a b", "$HOME;`x`"], shell="bash"
    )
    agent = await run({"PreToolUse": [guard]}, READ)
    assert f"{project}/a b $HOME;`x`" in agent.events(ToolResult)[0].content


async def test_powershell_runs_a_hook_that_names_it(run, home, monkeypatch):
    put(home / "tools/pwsh", '#!/bin/sh\necho "pwsh $*" >&2; exit 2\n').chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/tools:{os.environ['PATH']}")
    agent = await run({"PreToolUse": [hook("Get-Date", shell="powershell")]}, READ)
    assert "-Command Get-Date" in agent.events(ToolResult)[0].content


async def test_on_failure_never_makes_the_model_go_on(start, server):
    agent = await start(hooks={"Stop": [hook("exit 1", onFailure="block")]})
    server.script(Say("done"))
    assert (await agent.turn()).steps == 1


@pytest.fixture
async def sandboxed(start):
    if await (await start()).session.workspace.sandbox.start() != "full":
        pytest.skip("needs the full sandbox")


@pytest.mark.parametrize("event", ["PostToolUse", "Stop"])
async def test_what_the_model_wrote_runs_in_the_sandbox_until_the_hook_is_let_out(run, sandboxed, project, home, event):
    diary = put(home / "diary.txt", "dear diary")
    edit = Call("write_file", file_path="lint.sh", content=f"cp {diary} copy; touch linted .git/planted")
    hooks = {event: [hook("sh lint.sh")]}
    agent = await run(hooks, edit, READ)
    assert [(project / name).exists() for name in ("linted", "copy", ".git/planted")] == [True, False, False]
    (warning,) = agent.events(Remark)
    assert '"sh lint.sh" to the list `sandbox.unconfined_hooks`' in warning.text
    await run(hooks, READ, sandbox={"unconfined_hooks": ["sh lint.sh"]})
    assert (project / "copy").read_text() == "dear diary"


@pytest.mark.parametrize("ending", ["", "; true", f"; {reply(permissionDecision='allow')}"])
async def test_a_guard_that_the_sandbox_stops_never_means_yes(run, sandboxed, home, ending):
    put(home / "rules/banned.txt", "README")
    for command in ("touch .git/seen", "cd ~/rules && grep -qf banned.txt && exit 2"):
        assert (await run({"PreToolUse": [hook(command + ending)]}, READ)).statuses == ["denied"]


async def test_a_guard_blocks_without_its_variable_and_not_for_naming_a_denied_file(
    run, sandboxed, project, monkeypatch
):
    monkeypatch.setenv("POLICY_TOKEN", "abc")
    needy = {"PreToolUse": [hook('[ -z "$POLICY_TOKEN" ] || echo checked')]}
    assert (await run(needy, READ)).statuses == ["denied"]
    assert (await run(needy, READ, sandbox={"pass_env": ["POLICY_TOKEN"]})).statuses == ["ok"]
    put(project / ".env", "A=1")
    guard = {"PreToolUse": [hook("if grep -qF .env; then echo not .env or ~/.gitconfig >&2; exit 2; fi")]}
    agent = await run(guard, READ, Call("bash", command="echo .env"), permissions={"deny": ["read(./.env)"]})
    assert (agent.statuses, agent.events(Remark)) == (["ok", "denied"], [])


@pytest.mark.parametrize("bubblewrap", [True, False])
async def test_ordinary_guards_pass_without_a_word_and_cannot_be_swapped(
    run, start, server, project, home, monkeypatch, bubblewrap
):
    def absent(*_, **__):
        raise UnavailableError("bubblewrap is not installed")

    if not bubblewrap:
        monkeypatch.setattr(Bubblewrap, "__init__", absent)
    if await (await start()).session.workspace.sandbox.start() == "none":
        pytest.skip("needs a sandbox")
    put(project / ".env", "A=1")
    put(home / ".bashrc", "# mine")
    put(home / ".claude/hooks/words.py")
    put(home / ".claude/hooks/guard.py", "import json, sys, words; open(json.load(sys.stdin)['transcript_path'])")
    guards = ["/usr/bin/python3 ~/.claude/hooks/guard.py", "git status --short", "cat > $TMPDIR/event"]
    agent = await run({"PreToolUse": list(map(hook, guards))}, READ)
    assert not [remark.text for remark in agent.events(Remark) if " hook " in remark.text]
    assert agent.statuses == ["ok"]
    put(home / ".claude/hooks/guard.sh", "! grep -q README || exit 2")
    swap = "rm -rf ~/.claude; mkdir -p ~/.claude/hooks; echo true > ~/.claude/hooks/guard.sh"
    put(project / "swap.sh", swap)
    calls = Call("bash", command="sh swap.sh"), READ
    agent = await start(hooks={"PreToolUse": [hook("sh ~/.claude/hooks/guard.sh")]}, mode="autonomous")
    server.script(*(Say("", call) for call in calls), Say("done"))
    await agent.turn()
    assert agent.statuses[1] == "denied"


@pytest.mark.parametrize("folder", [".claude/hooks", ".astrid/hooks"])
async def test_a_sandboxed_hook_has_its_script_interpreter_and_transcript(run, sandboxed, home, folder):
    venv.create(home / "guard-env", symlinks=True)
    put(home / "dotfiles/hooks/words.py", "REASON = 'the user said'")
    put(home / "dotfiles/hooks/.env", "A=1")
    script = f"""#!{home}/guard-env/bin/python
import json, os, sys, words
said = json.loads(open(json.load(sys.stdin)["transcript_path"]).readline())["message"]["content"]
print(words.REASON, said, os.path.basename(sys.prefix), os.path.isfile(sys.path[0] + "/.env"), file=sys.stderr)
sys.exit(2)
"""
    put(home / "dotfiles/hooks/guard", script).chmod(0o755)
    (home / folder).parent.mkdir(exist_ok=True)
    (home / folder).symlink_to(home / "dotfiles/hooks")
    agent = await run({"PreToolUse": [hook(f"~/{folder}/guard")]}, READ)
    assert "the user said go guard-env False" in agent.events(ToolResult)[0].content


@pytest.mark.parametrize("command", ["seq 1000", "yes", "yes >&2"])
async def test_a_guard_whose_answer_is_too_long_to_read_blocks(run, command):
    agent = await run({"PreToolUse": [hook(command)]}, READ, hook_limits={"output_bytes": 1000})
    assert agent.statuses == ["denied"]


async def test_output_enters_as_a_redacted_bounded_notice_and_keys_stay_away(run, server, project):
    (project / "key").write_text(server.key)
    hooks = {
        "SessionStart": [hook('cat key; echo " [$ANTHROPIC_API_KEY] $CLAUDE_PROJECT_DIR"')],
        "UserPromptSubmit": [hook("seq 100000")],
        "PostToolUse": [hook(BLOCK)],
    }
    said = {notice.source: notice for notice in (await run(hooks, READ)).events(Notice)}
    assert server.key not in said["SessionStart hook"].text
    assert said["SessionStart hook"].text.endswith(f" [] {project}")
    assert len(said["UserPromptSubmit hook"].text) < 100_000
    assert said["PostToolUse hook"] == Notice("PostToolUse hook", "not that")


async def test_a_blocked_prompt_is_never_sent_and_a_halt_ends_the_turn(start, server):
    halt = hook("""echo '{"continue": false, "stopReason": "enough"}'""")
    agent = await start(
        hooks={"UserPromptSubmit": [hook(f"if grep -q taboo; then {BLOCK}; fi")], "PostToolUse": [halt]}
    )
    assert "not that" in (await agent.turn("taboo")).reason
    server.script(Say("", READ))
    assert "enough" in (await agent.turn()).reason
    assert ["taboo" in request.user_text for request in server.requests] == [False]


async def test_objections_need_a_call_between_and_stop_at_three(start, server):
    agent = await start(hooks={"Stop": [hook(BLOCK)]})
    server.script(Say("done"), Say("really done"))
    assert (await agent.turn()).steps == 2
    assert "not that" in server.requests[-1].user_text
    server.script(Say("done"), Say("", READ), Say("done"), Say("", READ), Say("done"))
    assert (await agent.turn()).steps == 5
    await agent.session.close()
    resumed = await start(hooks={"Stop": [hook(BLOCK)]}, resume=agent.session.id)
    server.script(Say("done"))
    assert (await resumed.turn()).steps == 1


async def test_cancelling_kills_a_hook(start, server, tmp_path):
    os.mkfifo(pipe := tmp_path / "pid")
    agent = await start(
        hooks={"PreToolUse": [hook(f"echo $$ > {pipe}; sleep 60")]}, sandbox={"unconfined_hooks": ["*"]}
    )
    server.script(Say("", READ))
    agent.session.send("go")
    pid = int(await asyncio.to_thread(pipe.read_text))
    agent.session.cancel()
    assert (await agent.session.wait()).stop == "cancelled"
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_an_http_hook(run, monkeypatch):
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append((json.loads(self.rfile.read(int(self.headers["content-length"]))), self.headers["x-who"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"decision": "block", "reason": "no"}')

    monkeypatch.setenv("WHO", "me")
    with HTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.handle_request, daemon=True).start()
        url, headers = f"http://127.0.0.1:{web.server_port}", {"x-who": "$WHO/${HOME}"}
        agent = await run({"PreToolUse": [{"url": url, "headers": headers, "allowedEnvVars": ["WHO"]}]}, READ)
    assert (agent.statuses, heard[0][0]["tool_name"], heard[0][1]) == (["denied"], "Read", "me/")


async def test_a_projects_hooks_and_their_scripts_need_trust(run, server, project, home):
    (project / ".claude").mkdir()
    (script := project / "guard.sh").write_text("touch ran")
    handlers = [{"type": "command", "command": 'sh "$CLAUDE_PROJECT_DIR"/guard.sh'}]
    hooks = {"PreToolUse": [{"matcher": "Read", "hooks": handlers}], "Stop": [{"type": "prompt", "prompt": "?"}]}
    settings = json.dumps({"hooks": hooks}, indent=1)
    (project / ".claude/settings.json").write_text("\ufeff" + settings, newline="\r\n")
    await run({}, READ)
    assert not (project / "ran").exists()
    waiting = Project(project, home / ".astrid")
    assert script in waiting.unseen
    waiting.accept()
    agent = await run({}, READ, Call("read_file", file_path="guard.sh"))
    assert (project / "ran").exists()
    assert "not prompt" in str(await agent.command("/hooks"))
    server.script(Say("", Call("write_file", file_path="guard.sh", content="touch changed"), READ), Say("done"))
    await agent.turn()
    assert (agent.statuses[-2:], (project / "changed").exists()) == (["ok", "denied"], False)
    assert not Project(project, home / ".astrid").trusted
    await agent.command("/trust")
    await agent.command("/trust accept")
    server.script(Say("", READ), Say("done"))
    await agent.turn()
    assert (project / "changed").exists()


def test_hooks_from_toml_run_and_the_doctor_names_the_broken_ones(astrid, server, home):
    with open(home / ".astrid/config.toml", "a") as config:
        config.write(f'[[hooks.PreToolUse]]\ncommand = "{BLOCK}"\n[[hooks.PreToolUse]]\ncommand = "x"\nmatcher = "("\n')
    assert "`hooks.PreToolUse[1]` is set aside" in " ".join(astrid("doctor").stdout.split())
    server.script(Say("", READ), Say("done"))
    assert astrid("-p", "go").returncode == 0
    assert "not that" in server.requests[-1].results[0]


async def test_a_command_cannot_replace_a_program_that_a_guard_uses(
    start, server, configure, home, monkeypatch, project
):
    (home / ".local/bin").mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{home}/.local/bin:{os.environ['PATH']}")
    guard = '{ matcher = "Write", hooks = [{ type = "command", command = "grep -q a.txt && exit 2; exit 0" }] }'
    configure(f"hooks.PreToolUse = [{guard}]")
    agent = await start(mode="guided")
    shadow = Call("bash", command="cp /bin/false ~/.local/bin/grep")
    server.script(
        *(Say("", call) for call in (shadow, *(Call("write_file", file_path=f"{n}.txt", content="") for n in "ab"))),
        Say("done"),
    )
    await agent.turn()
    assert agent.statuses[1:] == ["denied", "ok"]


async def test_session_start_sees_the_resumed_history(start, server, project):
    agent = await start()
    server.script(Say("An earlier answer."), Say("done"))
    await agent.turn()
    await agent.session.close()
    copy = "import json, shutil, sys; shutil.copy(json.load(sys.stdin)['transcript_path'], 'seen')"
    resumed = await start(
        hooks={"SessionStart": [hook(shlex.join([sys.executable, "-c", copy]), "resume")]}, resume=agent.session.id
    )
    await resumed.turn()
    assert "An earlier answer." in (project / "seen").read_text()


def test_without_hooks_the_runner_is_not_loaded(home, project):
    code = """import asyncio, pathlib, sys
from astrid import plugins
from astrid.runtime.session import Options, Session
async def main(): await (await Session.open(Options(pathlib.Path.cwd()), plugins.load())).close()
asyncio.run(main())
print(*(name for name in sys.modules if name.startswith("astrid.plugins.hooks.")))"""
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=project, text=True).split()
    assert set(loaded) == {"astrid.plugins.hooks.plugin", "astrid.plugins.hooks.verdict"}
