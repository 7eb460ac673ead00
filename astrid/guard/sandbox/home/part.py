"""The user's home folder and the temporary folder, as a command sees them."""

import os

from astrid.config.home import workspace_folder
from astrid.guard.sandbox.home.caches import cache_variables
from astrid.guard.sandbox.part import Part
from astrid.guard.sandbox.plan import Plan, Request, within


class Home(Part):
    def shape(self, plan: Plan, request: Request) -> None:
        context = self.context
        cache = os.path.realpath(workspace_folder(context.home, context.workspace) / "cache")
        for folder in (plan.temp, cache):
            if not os.path.isdir(folder):
                os.makedirs(folder, mode=0o700, exist_ok=True)
        plan.rights[cache] = "write"
        # Under /tmp the way to the workspace is read-only, and it may be a folder that a program wants for itself.
        usual_temp = "/var/tmp" if within(str(context.workspace), ["/tmp"]) else "/tmp"
        temp = usual_temp if context.backend and context.backend.remaps_temp else plan.temp
        plan.variables |= cache_variables(cache, request.access == "network")
        plan.variables |= dict.fromkeys(["TMPDIR", "TMP", "TEMP"], temp)
