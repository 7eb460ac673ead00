import json
import signal
import subprocess

import pytest

from tests.support.model import Call, Say

STREAM = ("-p", "--input-format", "stream-json", "--output-format", "json")


def test_model_effort_and_an_appended_prompt(astrid, server):
    server.script(Say("a"), Say("b"))
    astrid("-p", "go", "-m", "anthropic/claude-opus-5-6", "--effort", "low", "--append-system-prompt", "Be {brief}.")
    done = astrid("continue", "-p", "more", "--effort", "max", "--append-system-prompt", "Be {brief}.")
    assert done.stdout == "b\n"
    assert [request.body["output_config"]["effort"] for request in server.requests] == ["low", "max"]
    assert "Be {brief}." in str(server.requests[0].body["system"])


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffmodel = "local/test"\r\npermissions.deny = ["bash(ls *)"]\r\n',
        '{"model": "local/test", "permissions": {"deny": ["Bash(ls:*)"]}, "statusLine": {}}',
    ],
)
def test_a_settings_file_lies_under_the_other_flags(astrid, server, tmp_path, text):
    (tmp_path / "ci").write_text(text)
    server.script(Say("", Call("bash", command="ls -a"), Call("bash", command="pwd")), Say("ok"))
    done = astrid("-p", "go", "--settings", str(tmp_path / "ci"), "--deny", "bash(pwd)", "--output-format", "json")
    assert [denial["title"] for denial in json.loads(done.stdout)["denied"]] == ["ls -a", "pwd"]
    assert server.requests[0].body["model"] == "test"
    assert ("no effect here: statusLine" in done.stderr) == ("statusLine" in text)


def test_a_hook_and_a_server_by_flag(astrid, server):
    hooks = {"hooks": {"PreToolUse": [{"hooks": [{"type": "command", "command": "echo not today >&2; exit 2"}]}]}}
    servers = {"mcpServers": {"tracker": {"command": "true"}}}
    server.script(Say("", Call("bash", command="pwd")), Say("ok"))
    astrid("-p", "go", "--settings", json.dumps(hooks), "--mcp-config", json.dumps(servers))
    assert "MCP servers: tracker" in str(server.requests[0].body)
    assert "not today" in server.requests[1].results[0]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["-p", "go", "--settings", "missing.toml"], "--settings missing.toml: No such file"),
        (["-p", "go", "--mcp-config", "{oops"], "--mcp-config: not valid JSON"),
        (["-p", "go", "--mcp-config", '{"mcpServers": {"a": 1}}'], "the MCP server `a`: it must be an object"),
        (["-p", "go", "--worktree-name", "../up"], "cannot name a branch"),
        (["--input-format", "stream-json"], "Add --print"),
        (["resume", "-p", "--settings", '{"disableAllHooks": true}'], "no effect here: disableAllHooks"),
        (["resume", "-p"], "--resume needs an id"),
        (["--plain", "attach", "nonesuch"], "no terminal"),
        (["--plain", "rewind"], "no session"),
        (["--mode", "guided", "doctor"], "Put `doctor` first"),
        (["--worktree", "fix-login"], "--worktree-name fix-login"),
        (["-p", "go", "--json"], "--output-format json"),
        (["sesions", "list"], "Did you mean `astrid sessions`?"),
    ],
)
def test_mistakes_reach_no_model(astrid, server, words, said):
    done = astrid(*words)
    assert (done.returncode, server.requests) == (2, [])
    assert said in done.stderr


def test_help_is_shown_whatever_word_follows(astrid):
    done = astrid("--help", "sessions")
    assert done.returncode == 0 and "--continue" in done.stdout


def test_each_streamed_message_gets_a_result_until_a_bad_line(astrid, server):
    server.script(Say("a"), Say("b"))
    claude = {"type": "user", "message": {"role": "user", "content": [{"type": "text", "text": "two"}]}, "uuid": "x"}
    lines = ['\ufeff{"type": "user", "text": "one"}', "", json.dumps(claude), '{"type": "user"', json.dumps(claude)]
    done = astrid(*STREAM, stdin="\r\n".join(lines))
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(it["result"], it["steps"], it["exit_code"]) for it in results] == [("a", 1, 0), ("b", 1, 0), ("", 0, 2)]
    assert (done.returncode, len(server.requests)) == (2, 2)
    assert "Line 4 of standard input" in results[2]["reason"]


def test_a_result_comes_while_the_input_is_open_and_a_signal_ends_the_wait(project, server):
    server.script(Say("a"))
    with subprocess.Popen(["astrid", *STREAM], cwd=project, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b'{"type": "user", "message": {"content": "one"}}\n')
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["result"] == "a"
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 130
