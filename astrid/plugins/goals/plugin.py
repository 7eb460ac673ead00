"""Holds the session's goal, checks it whenever the model would stop, and starts attempts."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta
from msgspec.structs import replace

from astrid.guard.action import Action, Output, Running
from astrid.plugins.checkpoints.session import checkpoints_of
from astrid.plugins.goals.settings import GOALS, MOST_ATTEMPTS, MOST_CHECKS
from astrid.plugins.interfaces import Delegation, Isolation
from astrid.protocol.dialogs import ShowText
from astrid.protocol.errors import ToolError, UsageError
from astrid.protocol.events import MAIN, Entry, Goal, Labels, Option, Outcome, Status
from astrid.protocol.messages import Notice, Reply, UserMessage
from astrid.protocol.text import fenced, literal, valid
from astrid.runtime.commands import CommandContext, one_of
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.kernel import EXIT_AT_A_LIMIT
from astrid.runtime.plugin import Command, Plugin, Warn
from astrid.runtime.system_prompt import read_prompt
from astrid.tools.tool import Arguments, Tool

if TYPE_CHECKING:
    from astrid.plugins.goals.attempts import Attempts
    from astrid.plugins.goals.rounds import GoalRounds

GOAL_USAGE = "[TEXT | --until COMMAND | clear]"
# As on the command line. Without the quotes, the flag may be a word of the task.
_TASK_AND_CHECK = r"""(?s)(?P<task>.*\S)\s--until[ =](['"`])(?P<check>.+)\2"""
IN_PLAN_MODE = "Plan mode changes nothing, so it cannot reach a goal. Choose another --mode."
CONFIRMING = Labels("change them", "What should change?", dismiss="leave it to a reviewer")


class ProposeChecks(Arguments, frozen=True):
    """Propose the commands that tell whether the goal that the user set with /goal is met."""

    commands: Annotated[list[str], Meta(max_length=MOST_CHECKS)]
    unchecked: Annotated[str, Meta(description="The part of the goal that no command can check")] = ""


def _propose(agent: AgentContext, proposal: ProposeChecks) -> Action:
    async def run(_: Running) -> Output:
        return await agent.session.plugins(GoalsPlugin)[0].propose(agent, proposal)

    return Action(", ".join(proposal.commands), (), run, ordered=True)


class GoalsPlugin(Plugin):
    settings = (GOALS,)
    tools = (Tool("propose_checks", ProposeChecks, _propose, "Checks", "think", main_only=True),)

    def __init__(self, session: SessionContext) -> None:
        super().__init__(session)
        options = session.options
        self._goal, self._since_turn = Goal(), 0
        self._from_flags = Goal(_commands(options.until))  # stored with the first message, as an empty session is not
        self._attempts_wanted = self._attempt_count(options.attempts) if options.attempts else 0
        self._attempts: Attempts | None = None
        self._rounds: GoalRounds | None = None  # the main agent's, in this turn
        self._no_winner = ""
        self._replied = False  # a turn that only compacts the history leaves the goal alone
        self._reminded_turn = 0
        self._publish()

    def commands(self) -> list[Command]:
        until = "Work on until commands or a reviewer say that it is done"
        return [
            Command("goal", GOAL_USAGE, until, self._goal_command, complete=one_of("--until", "clear"), common=True),
            Command("attempts", "N TASK", "Have N agents try a task, and apply the best", self._attempts_command),
        ]

    def prompt(self, agent: AgentContext, parts: dict[str, str], warn: Warn) -> None:
        if self._goal.is_set and (agent.id == MAIN or (self._attempts and self._attempts.rounds_of(agent))):
            parts["goal"] = read_prompt("goal", __file__).format(conditions=_conditions(self._goal))

    async def start(self, past: list[Entry]) -> None:
        options = self.session.options
        if self.session.has_goal and self.session.agents[MAIN].mode == "plan" and not options.attended:
            raise UsageError(IN_PLAN_MODE)

    async def restore(self, past: list[Entry], timeline: list[Entry]) -> None:
        self._goal = Goal()
        for entry in timeline:
            self.apply(entry)
        self._replied = False
        self._publish()

    @staticmethod
    def still_needs(past: list[Entry], timeline: list[Entry]) -> list[Entry]:
        return [entry for entry in timeline if isinstance(entry.event, Goal)]

    def apply(self, entry: Entry) -> None:
        if isinstance(entry.event, Goal):
            self._since_turn = self._since_turn if self._goal.is_set else entry.id or 0
            self._goal, self._rounds = entry.event, None
            self._publish()
        elif isinstance(entry.event, Reply) and entry.agent == MAIN:
            self._replied = True

    def status(self, status: Status) -> Status:
        goal = self._current
        return replace(status, goal=" && ".join(goal.checks) or goal.judged) if goal.is_set else status

    async def before_step(self, agent: AgentContext) -> bool:
        if self._from_flags.is_set and agent.id == MAIN:
            await self._set(self._from_flags)
        return True

    async def after_message(self, agent: AgentContext, text: str) -> None:
        if not self._attempts_wanted or agent.halt:
            return
        from astrid.plugins.goals.attempts import Attempts

        self._attempts, self._attempts_wanted = Attempts(agent, self._attempts_wanted, self._goal), 0
        try:
            await self._attempts.run()
        except ToolError as error:
            agent.halt = self._no_winner = str(error)
        finally:
            self._attempts = None
            self._publish()

    async def before_end(self, agent: AgentContext) -> None:
        if agent.children or agent.mode == "plan":  # a sub-agent's result will start another turn
            return
        if agent.id != MAIN:
            if rounds := self._attempts and self._attempts.rounds_of(agent):
                await rounds.check()
        elif self._goal.is_set:
            await self._main_rounds(agent).check()
        elif self.session.settings.get(GOALS).remind and self._reminded_turn != self.session.turn:
            await self._remind(agent)

    async def after_turn(self, agent: AgentContext, outcome: Outcome) -> Outcome:
        no_winner, replied, self._no_winner, self._replied = self._no_winner, self._replied, "", False
        if no_winner:
            outcome = replace(outcome, stop="stuck", reason=no_winner, exit_code=EXIT_AT_A_LIMIT)
        is_the_end = outcome.stop != "done" or (replied and not (agent.children or agent.mailbox))
        if not (self._goal.is_set and is_the_end) or no_winner:
            return outcome
        if agent.mode == "plan":
            options = self.session.options
            for_script = not options.attended or (options.until and not options.interactive)  # as with --detach
            unmet = outcome.stop == "done" and for_script
            return replace(outcome, stop="stuck", reason=IN_PLAN_MODE, exit_code=EXIT_AT_A_LIMIT) if unmet else outcome
        from astrid.plugins.goals.receipt import with_goal

        rounds, self._rounds = self._main_rounds(agent), None
        assessed = await rounds.assess(outcome)
        result = assessed.goal
        assert result
        if assessed.stop == "done":
            await self._set(Goal())
        elif outcome.stop == "done" and self.session.options.attended:
            assessed = replace(assessed, reason=f"{assessed.reason} Send a hint, or drop the goal with /goal clear.")
        return replace(assessed, receipt=with_goal(outcome.receipt, result, await rounds.written_by_checks()))

    async def propose(self, agent: AgentContext, proposal: ProposeChecks) -> Output:
        """Only a goal in words takes a proposal, so a model can never replace the user's own commands."""
        session, goal = self.session, self._goal
        if not goal.open_to_proposal:
            raise ToolError("No goal is waiting for its checks. Only the user can set or change one.")
        try:
            commands = _commands([*goal.checks, *map(session.clean, proposal.commands)])
        except UsageError as error:
            raise ToolError(str(error)) from error
        proposed = Goal(commands, session.clean(proposal.unchecked).strip() if proposal.commands else goal.judged)
        options = (Option("Use them", "astrid runs them in the sandbox whenever the agent stops"),)
        document = _conditions(proposed)
        picked = await agent.ask("Is the goal met when these hold?", options, document, labels=CONFIRMING)
        edited = picked.document if picked.document != document else None
        if picked.words or edited:
            changes = f"{picked.words}\n{edited or ''}".rstrip()
            return Output(f"Propose them again, with the user's changes:\n{changes}", skipped=True)
        await self._set(proposed if picked.options else Goal(goal.checks, goal.judged))
        if not picked.options:
            return Output("A reviewer will judge it. Go on.", skipped=True)
        return Output("The user confirmed them. Now do the work.")

    @property
    def _current(self) -> Goal:
        return self._from_flags if self._from_flags.is_set else self._goal

    def _main_rounds(self, main: AgentContext) -> "GoalRounds":
        from astrid.plugins.goals.rounds import GoalRounds

        self._rounds = self._rounds or GoalRounds(main, self._goal, self._since_turn)
        return self._rounds

    async def _remind(self, agent: AgentContext) -> None:
        if not checkpoints_of(self.session).in_use:  # nothing has been written, so a chat pays nothing for this
            return
        from astrid.plugins.goals.reminder import reminder

        if notice := await reminder(agent):
            self._reminded_turn = self.session.turn
            agent.mailbox.append(notice)

    async def _set(self, goal: Goal) -> None:
        self._from_flags = Goal()
        if goal != self._goal:
            await self.session.events.record(MAIN, goal)
        self._publish()
        self.session.changed()

    def _publish(self) -> None:
        working = self._attempts_wanted or self._attempts
        self.session.has_goal = bool(self._goal.is_set or self._from_flags.is_set or working)

    def _attempt_count(self, count: int) -> int:
        if not 2 <= count <= MOST_ATTEMPTS:
            raise UsageError(f"The number of attempts must be from 2 to {MOST_ATTEMPTS}.")
        if not (self.session.plugins(Isolation) and self.session.plugins(Delegation)):
            raise UsageError("Attempts need the plugins for sub-agents and worktrees, and this astrid lacks one.")
        if not self.session.workspace.checkout:
            raise UsageError("Attempts work in git worktrees, and this folder is in no repository. Run `git init`.")
        return count

    async def _goal_command(self, context: CommandContext, argument: str) -> ShowText | None:
        session, goal = context.session, self._current
        first, _, rest = argument.strip().partition(" ")
        if not first:
            none = f"There is no goal. Set one with `/goal {GOAL_USAGE}`."
            return ShowText(f"The goal is met when these hold:\n{_conditions(goal)}" if goal.is_set else none)
        if argument.strip().lower() == "clear":
            await self._set(Goal())
            return ShowText("The goal is dropped." if goal.is_set else "There is no goal.")
        if first == "--until":
            message = UserMessage(f"Go on until this passes: {_commands([_unquoted(rest)])[0]}")
            await self._set(Goal(_commands([*goal.checks, _unquoted(rest)]), goal.judged))
        elif both := re.fullmatch(_TASK_AND_CHECK, argument.strip()):
            message = session.message(both["task"])
            await self._set(Goal(_commands([*goal.checks, both["check"]]), goal.judged))
        else:
            message = session.message(argument)
            attended = session.options.attended  # or else nobody could confirm a proposal
            await self._set(Goal(goal.checks, session.clean(message.text), open_to_proposal=attended))
            if attended:
                session.main.post(Notice("goal's checks", read_prompt("propose", __file__), True, True), wake=False)
        session.main.post(message)
        return None

    async def _attempts_command(self, context: CommandContext, argument: str) -> None:
        count, _, task = argument.strip().partition(" ")
        if not (count.isdecimal() and len(count) < 9 and task.strip()):
            raise UsageError("Write it as /attempts N TASK, such as /attempts 3 fix the flaky test.")
        if context.session.status.working:
            raise UsageError("An agent is at work. Let it end, or stop it with Esc.")
        message, self._attempts_wanted = context.session.message(task), self._attempt_count(int(count))
        self._publish()
        context.session.main.post(message)


def _commands(texts: Iterable[str]) -> tuple[str, ...]:
    commands = tuple(dict.fromkeys(valid(text).strip() for text in texts))
    if not all(commands) or any("\0" in command for command in commands):
        raise UsageError("A goal's command is empty. Give one that exits with 0 on success, such as 'pytest -q'.")
    if len(commands) > MOST_CHECKS:
        raise UsageError(f"A goal can have {MOST_CHECKS} commands at most. Put them in a script.")
    return commands


def _unquoted(text: str) -> str:
    """People quote the command as they would for the flag."""
    quote, text = text.strip()[:1], text.strip()
    return text[1:-1] if quote in ("'", '"', "`") and text.endswith(quote) and text.count(quote) == 2 else text


def _conditions(goal: Goal) -> str:
    parts = [f"These commands exit with 0:\n{fenced(chr(10).join(goal.checks), 'sh')}"] if goal.checks else []
    return "\n".join([*parts, *([f"A reviewer agrees: {literal(goal.judged)}"] if goal.judged else [])])
