"""Shows a program its own files, such as a hook's script, where the sandbox would hide them."""

import os

from astrid.guard.sandbox.part import Part
from astrid.guard.sandbox.plan import Plan, Request, within
from astrid.guard.secret_names import has_secret_name

_VISIBLE = ("read", "write")


class OwnFiles(Part):
    def shape(self, plan: Plan, request: Request) -> None:
        for name in filter(os.path.exists, request.own_files):
            real = os.path.realpath(name)
            if name != real and plan.right_of(name) not in _VISIBLE and not within(name, plan.links):
                plan.links[name] = real
            if plan.right_of(real) not in _VISIBLE:
                plan.rights[real] = "read"
                if os.path.isdir(real):
                    secrets = (f"{real}/{it}" for it in os.listdir(real) if has_secret_name(it.lower()))
                    plan.rights |= {it: "masked" for it in secrets if os.path.isfile(it) and not os.path.islink(it)}
