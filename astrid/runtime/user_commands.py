"""Shell commands that come from the user and not from a model: those typed after `!`, and those that they confirmed."""

import asyncio
import json
import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from astrid.config.settings import Limits
from astrid.guard.action import Output, Running
from astrid.protocol.errors import AstridError, ToolError
from astrid.protocol.events import CallStarted, Ran, Remark
from astrid.protocol.messages import Exit, Notice
from astrid.runtime.context import AgentContext
from astrid.runtime.gate import live_output
from astrid.tools.context import ToolContext
from astrid.tools.shell import Bash, bash


async def run_user_command(agent: AgentContext, command: str) -> None:
    """It is the user's own: it passes no gate and no sandbox, and no rewind takes it back.

    The model gets its output with the user's next message.
    """
    session, call_id = agent.session, f"user-{os.urandom(4).hex()}"
    limits, title = session.settings.limits, session.clean(command)
    context = _own_shell(agent, agent.tool_context.root, limits)
    agent.emit(CallStarted(call_id, "bash", title))
    try:
        await agent.workspace.learn_secrets(everywhere=True)
        title = session.clean(command)  # again, with the secrets that were just learned
        await session.audit_now("user command", detail=title)
        with live_output(session.redactor, call_id, agent.emit) as show:
            call = Bash(command, int(limits.command_max_seconds * 1000), access="full")
            output = await bash(context, call).run(Running(call_id, show))
    except asyncio.CancelledError:
        output = Output("[Interrupted.]")
    except (AstridError, ToolError) as error:
        output = Output(str(error))
    await context.close()
    ran = Ran(call_id, title, await agent.fit(output.content), _exit_code(output))
    try:
        await agent.record(ran)
    except AstridError as error:
        agent.emit(ran)
        agent.emit(Remark(str(error), "error"))
    tell_model(agent, ran)


async def run_confirmed_command(
    agent: AgentContext,
    call: Bash,
    title: str,
    by: str,
    limits: Limits,
    *,
    for_goal: bool = False,
    check: Callable[[], None] | None = None,
) -> tuple[Ran, bool]:
    """It passes the gate like a call of the model's, and is recorded. Raises `ToolError` if it is refused.

    It is not asked about again, unless even autonomous mode would ask. `by` says in the audit log who allowed it.
    `check` runs in a thread after any approval, just before the command, and can refuse it by raising `ToolError`.
    Also returns whether it failed, as the sandbox can fail a command whose exit code is 0.
    """
    context, call_ids = _own_shell(agent, agent.workspace.root, limits), []
    action = bash(context, replace(call, timeout=int(limits.command_max_seconds * 1000)))
    for_hooks = json.dumps({"command": call.command}) if for_goal else ""  # a model may have proposed it

    async def run(running: Running) -> Output:
        if check:
            await asyncio.to_thread(check)
        call_ids.append(running.call_id)
        agent.emit(CallStarted(running.call_id, "bash", title, for_goal=for_goal))
        return await action.run(running)

    try:
        output = await agent.act("bash", replace(action, run=run), by, for_hooks)
    finally:
        await context.close()
    text = (await agent.workspace.result("", "", "ok", output, limits=limits)).content
    await agent.record(ran := Ran(call_ids[0], title, text, _exit_code(output), for_goal=for_goal))
    return ran, output.failed


def tell_model(agent: AgentContext, ran: Ran) -> None:
    """The command and its output go to the model with the user's next message."""
    text = f"$ {ran.command}\n{ran.output}"
    agent.post(Notice("a command that the user ran", text, verbatim=True, kind="shown_elsewhere"), wake=False)


def _own_shell(agent: AgentContext, root: Path, limits: Limits) -> ToolContext:
    """It starts at `root`, wherever the model's shell has moved to."""
    workspace = agent.workspace
    return ToolContext(root, workspace.spill, limits, workspace.policy.may_read, workspace.sandbox)


def _exit_code(output: Output) -> int | None:
    return output.details.code if isinstance(output.details, Exit) else None
