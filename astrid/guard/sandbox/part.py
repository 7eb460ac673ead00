"""The interface through which a feature, such as git or network access, takes part in the sandbox."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol, TypeVar

from msgspec import Struct, field

from astrid.config.settings import SandboxSettings
from astrid.guard.action import Action, Running
from astrid.guard.boundary import Boundary
from astrid.guard.permissions import Rulebook
from astrid.guard.sandbox.plan import Backend, Launch, SandboxPlan, SandboxRequest, UnavailableError
from astrid.protocol.effects import Credential, Effect

if TYPE_CHECKING:  # the view is imported when the sandbox starts, off the launch path
    from astrid.guard.sandbox.view import SandboxView

T = TypeVar("T")


class OffLoop(Protocol):
    async def __call__(self, work: Callable[[], T]) -> T:
        """Run `work` in a thread, holding the lock that guards the view and the making of plans."""


class SandboxContext(Struct):
    """What all the parts of one sandbox share."""

    workspace: Path
    boundary: Boundary
    home: Path  # astrid's
    user_home: str
    session_folder: Path
    settings: SandboxSettings
    environment: Mapping[str, str]  # the user's, secrets included
    rules: Callable[[], Rulebook]  # the current permission rules, with the user's grants
    view: "SandboxView"
    off_loop: OffLoop
    backend: Backend | None = None  # None during the trial plan, which is used to choose a backend
    shown_once: set[str] = field(default_factory=set)  # hidden folders that the user lets the next command read


class Execution(Struct, eq=False, weakref=True):
    """One confined program, from just before it is given its command until it has exited."""

    launch: Launch
    running: Running
    pid: int  # also the id of its process session
    output: Callable[[], str]  # so far
    exit_code: Callable[[], int | None]  # None while it runs
    notes: list[str] = field(default_factory=list)  # sentences for the model, to follow the output
    failed: bool = False  # set to make the call fail whatever the exit code
    follow_up: Action | None = None  # a further action of the same call, authorized separately
    waiting: int = 0  # counts open questions to the user. While there are any, the timeout is paused
    # Called before a background job's output is read, to bring its notes up to date.
    before_report: list[Callable[[], None]] = field(default_factory=list)

    def note(self, text: str, *, tell_user: bool = False) -> None:
        if text not in self.notes:
            self.notes.append(text)
            if tell_user:
                self.running.warn(text)

    async def authorize(self, title: str, effect: Effect) -> None:
        """Get permission for a further effect, which may ask the user. Raises `ToolError` if it is refused."""
        self.waiting += 1
        try:
            await self.running.authorize(title, effect)
        finally:
            self.waiting -= 1


class Part:
    """One feature of the sandbox. Every method is optional. The constructor runs in a thread and may block."""

    # Parts run in ascending order, and each sees the plan as the earlier ones left it. The built-in ones use 0 to 90.
    order: ClassVar[int] = 50

    def __init__(self, context: SandboxContext) -> None:
        self.context = context

    def offer_backend(self, trial: SandboxPlan, cause: UnavailableError) -> Backend | None:
        """A backend that can run `trial`, as bubblewrap cannot. Runs in a thread, and may raise `UnavailableError`."""
        return None

    def shape(self, plan: SandboxPlan, request: SandboxRequest) -> None:
        """Adjust the plan, or raise `ToolError` to refuse. It runs in a thread before each command: keep it quick.

        Shells are started in advance, and used only if the plan is still the same, so the result should be repeatable.
        """

    def around(self, execution: Execution) -> contextlib.AbstractAsyncContextManager[None]:
        """Entered before the program starts its work, and left when it has ended, even by timeout or cancellation."""
        return contextlib.nullcontext()

    async def answer(self, execution: Execution, question: object) -> int | None:
        """Answer a monitor's `Ask`: 0 lets the call go on, an errno fails it, and None leaves it to another part.

        A process that the program left running may ask after `around` has been left.
        """
        return None

    async def release(self, request: SandboxRequest) -> None:
        """Undo what `shape` set up for this request, unless its program is running. It may never have started."""

    def credentials(self, command: str, cwd: Path, named: str | None) -> tuple[Credential, ...]:
        """The credentials that a command would use. Runs in a thread."""
        return ()

    async def check_protected(self, execution: Execution) -> None:
        """Deal with the protected files that a program, or a process it left running, has created so far."""

    async def close(self) -> None:
        """Called when the session ends."""
