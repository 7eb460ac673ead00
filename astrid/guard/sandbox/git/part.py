"""What a command may do to git repositories, and the protected files that it may not create."""

from astrid.guard.sandbox.git.settings import GitSettings
from astrid.guard.sandbox.part import Context, Part
from astrid.guard.sandbox.plan import Plan, Request


class Git(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings = GitSettings(
            context.session_folder / "git", context.workspace, context.user_home, context.environment
        )

    def shape(self, plan: Plan, request: Request) -> None:
        view, backend = self.context.view, self.context.backend
        masked = plan.masked if backend and backend.confinement == "full" else []
        self._settings.exclude([name for name in map(view.from_repository, masked) if name])
        plan.rights[str(self._settings.folder)] = "read"
        plan.variables |= self._settings.variables
