"""Plans and the to-do list. Both live in tool results, so they follow a resume and a rewind.

Presenting a plan only stores it. The user is asked between steps, so a resumed session can ask just the same.
"""

from functools import partial
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from astrid.guard.action import Action, Output, Running
from astrid.protocol.dialogs import ShowText
from astrid.protocol.effects import Mode, stricter
from astrid.protocol.errors import ToolError
from astrid.protocol.events import MAIN, Entry, Event, Labels, Option, Status
from astrid.protocol.messages import Notice, Plan, Todo, Todos, ToolResult, UserMessage
from astrid.protocol.wording import MODE_SUMMARIES
from astrid.runtime.commands import CommandContext
from astrid.runtime.compaction import PLAN
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.main_agent import MainAgent
from astrid.runtime.plugin import Command, Plugin, Warn
from astrid.runtime.timeline import latest
from astrid.tools.tool import Arguments, Tool

HOW_TO_PLAN = (
    "Explore first. When a change is wanted, call use_tool with the name `present_plan` and the arguments "
    '{"plan": MARKDOWN}: the approach, the files and how you will check it. Only its approval lets you write.'
)
APPROVED = "The user approved the plan. Carry it out."
WORKING_MODES: tuple[Mode, ...] = ("safe", "guided", "autonomous")
REVIEWING = Labels("send back", "Send the plan back", "Say what should change.", "later")
PLAN_PREFACE = "The user approved this plan. Where their messages differ from it, follow those."
UNATTENDED = "Nobody is here to answer. Decide for yourself, and say what you assumed."
DISMISSED = "The user dismissed the question without an answer."
PRESENTED = "The user has the plan. It is not approved until a notice says so; after feedback, present it again."
ENTERING = (Option("Plan first", "read only, until you approve a plan"), Option("Carry on", "without a plan"))


class AskUser(Arguments, frozen=True):
    """Ask the user to choose, when the answer is theirs to give and changes the work. Write each option as
    `label: detail`, your favourite first. They can also answer in their own words."""

    question: str
    options: Annotated[list[str], Meta(min_length=2, max_length=9)]
    several: bool = False


def _ask_user(agent: AgentContext, arguments: AskUser) -> Action:
    clean = agent.session.clean

    async def run(_: Running) -> Output:
        if not agent.session.options.attended:
            return Output(UNATTENDED)
        options = tuple(Option(*clean(text).split(": ", 1)) for text in arguments.options)
        picked = await agent.ask(clean(arguments.question), options, several=arguments.several)
        lines = [f"The user chose: {arguments.options[index]}" for index in picked.options]
        if picked.words:
            lines.append(f"The user wrote: {picked.words}")
        return Output("\n".join(lines) or DISMISSED)

    return Action(arguments.question, (), run, ordered=True)


class EnterPlanMode(Arguments, frozen=True):
    """Ask to explore read-only and agree on a plan first. For large or unclear changes."""

    reason: str


class PresentPlan(Arguments, frozen=True):
    """In plan mode, give the user your whole plan, in Markdown, to approve."""

    plan: str


def _enter_plan_mode(agent: AgentContext, arguments: EnterPlanMode) -> Action:
    async def run(_: Running) -> Output:
        if agent.mode == "plan":
            return Output("You are in plan mode already.")
        if not agent.session.options.attended:
            return Output("Nobody is here to approve a plan. Think it through yourself, and carry on.")
        reason = agent.session.clean(arguments.reason)
        picked = await agent.ask(f"Switch to plan mode? {reason}", ENTERING)
        if agreed := picked.options == (0,):
            agent.mode = "plan"
            agent.session.changed()
        verdict = "You are now in plan mode." if agreed else "The user declined. Carry on without a plan."
        return Output(f"{verdict} They wrote: {picked.words}" if picked.words else verdict)

    return Action(arguments.reason, (), run, ordered=True)


def _present_plan(agent: AgentContext, arguments: PresentPlan) -> Action:
    plan = agent.session.clean(arguments.plan).strip()
    if not plan:
        raise ToolError("The plan is empty. Write it out in `plan`.")

    async def run(_: Running) -> Output:
        if agent.mode != "plan":
            raise ToolError("You are not in plan mode. Do the work, or call enter_plan_mode first.")
        return Output(PRESENTED, details=Plan(plan))

    return Action(plan.partition("\n")[0].lstrip("# "), (), run, ordered=True)


class WriteTodos(Arguments, frozen=True):
    """Replace the to-do list that the user sees. For work of 3 or more steps; keep one item in_progress."""

    items: list[Todo]


def _todo(agent: AgentContext, arguments: WriteTodos) -> Action:
    items = tuple(Todo(agent.session.clean(item.text), item.status) for item in arguments.items)
    progress = f"{sum(item.status == 'done' for item in items)} of {len(items)} done"

    async def run(_: Running) -> Output:
        return Output(f"Saved: {progress}.", details=Todos(items))

    return Action(progress, (), run)


_tool = partial(Tool[AgentContext], listed=True, main_only=True)


def _concerns_plan(event: Event) -> bool:
    match event:
        case Notice(kind="plan_approval") | UserMessage() | ToolResult(details=Plan()):
            return True
    return False


class PlanningPlugin(Plugin):
    tools = (
        _tool("todo", WriteTodos, _todo, "To do", "think", "Keep the to-do list", aliases="update_plan write_todos"),
        _tool("ask_user", AskUser, _ask_user, "Question", purpose="Ask you a question"),
        _tool("enter_plan_mode", EnterPlanMode, _enter_plan_mode, "Plan first?", "switch_mode", "Ask to plan first"),
        _tool("present_plan", PresentPlan, _present_plan, "Plan", "switch_mode", listed=False),  # see HOW_TO_PLAN
    )

    def __init__(self, session: SessionContext) -> None:
        super().__init__(session)
        self._todos: tuple[Todo, ...] = ()
        self._approved = self._proposed = ""

    def commands(self) -> list[Command]:
        return [Command("plan", "[TASK]", "Agree on a plan first, or show the plan", self._plan, common=True)]

    def prompt(self, agent: AgentContext, parts: dict[str, str], warn: Warn) -> None:
        if agent.mode == "plan" and agent.id == MAIN and agent.may_use("present_plan"):
            parts["mode"] += f" {HOW_TO_PLAN}"

    async def restore(self, past: list[Entry], timeline: list[Entry]) -> None:
        self._todos, self._approved, self._proposed = (), "", ""
        for entry in timeline:
            self.apply(entry)

    @staticmethod
    def still_needs(past: list[Entry], timeline: list[Entry]) -> list[Entry]:
        """The to-do list, the last approval with the plan before it, and whatever came last of plans and answers."""
        steps = [entry for entry in timeline if entry.agent == MAIN and _concerns_plan(entry.event)]
        approval = max((place for place, entry in enumerate(steps) if isinstance(entry.event, Notice)), default=0)
        todos = latest(timeline, lambda event: isinstance(event, ToolResult) and isinstance(event.details, Todos))
        return [*todos, *steps[: approval + 1][-2:], *steps[-1:]]

    def apply(self, entry: Entry) -> None:
        match entry.event if entry.agent == MAIN else None:
            case Notice(text=text, kind="plan_approval"):  # a plan that the user edited follows its first paragraph
                self._approved, self._proposed = text.partition("\n\n")[2] or self._proposed, ""
            case UserMessage():
                self._proposed = ""
            case ToolResult(details=Todos(items)):
                self._todos = items
            case ToolResult(details=Plan(text)):
                self._proposed = text

    def status(self, status: Status) -> Status:
        return replace(status, todos=self._todos)

    async def before_step(self, agent: AgentContext) -> bool:
        if not isinstance(agent, MainAgent):
            return True
        options = self.session.options
        if self._proposed and not agent.has_user_mail and options.attended and options.loosest_mode != "plan":
            await _review(agent, self._proposed)
            agent.steps = 0
        return agent.has_user_mail or not self._proposed

    async def carry_over(self, agent: AgentContext, most_items: int) -> list[str | Notice]:
        if agent.id != MAIN:
            return []
        plan = Notice(PLAN, self._approved and f"{PLAN_PREFACE}\n\n{self._approved}", verbatim=True)
        return [plan, *(f"To do ({todo.status}): {todo.text}" for todo in self._todos)]

    def client_attached(self) -> None:
        """Ask again about a plan that was left waiting."""
        main = self.session.agents[MAIN]
        if self._proposed and self.session.options.attended and isinstance(main, MainAgent) and not main.busy:
            main.first_turn = self.session.turn
            main.wake()

    async def _plan(self, context: CommandContext, task: str) -> ShowText | None:
        session = context.session
        if task:
            message = session.message(task)
            await session.set_mode("plan")
            session.main.post(message)
        elif self._proposed and session.options.attended:
            self.client_attached()
        elif plan := self._proposed or self._approved:
            return ShowText(f"{plan}\n\n*`/plan TASK` starts a new plan.*")
        else:
            await session.set_mode("plan")
            return ShowText("Plan mode: nothing changes until you approve a plan. Say what you want done.")
        return None


async def _review(main: MainAgent, plan: str) -> None:
    """Put the plan to the user. It stays proposed if they dismiss it."""
    modes = [mode for mode in WORKING_MODES if stricter(mode, main.session.options.loosest_mode) == mode]
    options = tuple(Option(mode, MODE_SUMMARIES[mode]) for mode in modes)
    picked = await main.ask("Approve this plan? Pick a mode", options, plan, labels=REVIEWING)
    edited = picked.document if picked.document != plan else None
    if picked.options:
        mode = modes[picked.options[0]]
        text = f"{APPROVED} They edited it, so follow this version:\n\n{edited}" if edited else APPROVED
        approval = Notice("plan approval", text, authority=True, kind="plan_approval")
        await main.record(replace(main.choices, mode=mode), approval)
        main.mode = mode
        edited = None
    if words := [text for text in (picked.words, edited and f"I edited the plan:\n\n{edited}") if text]:
        main.post(UserMessage("\n\n".join(words)))
