"""What Landlock and Seatbelt need besides their own rules."""

from astrid.guard.sandbox.fallback.landlock import Landlock
from astrid.guard.sandbox.fallback.seatbelt import Seatbelt
from astrid.guard.sandbox.part import Part
from astrid.guard.sandbox.plan import Plan, Request, parents


class Fallback(Part):
    def shape(self, plan: Plan, request: Request) -> None:
        backend = self.context.backend
        if isinstance(backend, Landlock) and request.monitored:
            _add_monitors(plan)
        elif isinstance(backend, Seatbelt) and not request.read_only:
            backend.open_loopback()


def _add_monitors(plan: Plan) -> None:
    from astrid.guard.sandbox.fallback.devices import DeviceMonitor
    from astrid.guard.sandbox.fallback.files import FileMonitor
    from astrid.guard.sandbox.fallback.sockets import SocketMonitor

    rights = plan.rights | {plan.temp: "write"}
    writable = {path for path, right in rights.items() if right == "write"}
    pinned: set[str] = set()
    conceals = False
    for path, right in rights.items():
        if not writable.isdisjoint(folders := parents(path)):
            pinned.update([path, *folders] if right != "write" else [path])
            conceals |= right in ("masked", "hidden")
    plan.monitored = True
    plan.monitors += [
        DeviceMonitor(),
        FileMonitor(rights, frozenset(pinned), conceals),
        SocketMonitor(rights, plan.ports, plan.access == "network"),
    ]
