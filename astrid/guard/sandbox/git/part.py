"""What a command may do to git repositories, and the protected files that it may not create."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from astrid.guard.sandbox.git.aside import SetAside
from astrid.guard.sandbox.git.settings import GitSettings
from astrid.guard.sandbox.part import Context, Execution, Part
from astrid.guard.sandbox.plan import Plan, Request


class Git(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._aside = SetAside(context)
        self._settings = GitSettings(
            context.session_folder / "git", context.workspace, context.user_home, context.environment
        )

    def shape(self, plan: Plan, request: Request) -> None:
        view, backend = self.context.view, self.context.backend
        masked = plan.masked if backend and backend.confinement != "partial" else []
        masked = [*masked, *plan.denied]
        self._settings.exclude([name for name in map(view.from_repository, masked) if name])
        plan.rights[str(self._settings.folder)] = "read"
        plan.variables |= self._settings.variables

    @contextlib.asynccontextmanager
    async def around(self, execution: Execution) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await asyncio.shield(self.check_protected(execution))

    async def check_protected(self, execution: Execution) -> None:
        await self._aside.check(execution)
