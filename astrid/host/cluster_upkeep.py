"""The cluster's part of `doctor`, `system_health` and `sessions cleanup`. It loads `cluster/` only when used."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from astrid.protocol.errors import AstridError
from astrid.protocol.text import first_few, without_password

if TYPE_CHECKING:
    from astrid.config.settings import ClusterSettings
    from astrid.runtime.options import ClusterCheck

_NAMES_SHOWN = 10


class Upkeep:
    async def examine(self, settings: ClusterSettings) -> list[ClusterCheck]:
        from astrid.host.cluster import queue
        from astrid.host.cluster.connection import open_cluster

        subject = "storage"
        checks: list[ClusterCheck] = []
        try:
            async with open_cluster(settings) as cluster:
                await cluster.bucket.check_conditional_writes()
                checks.append((subject, "ok", f"{cluster.bucket.name} honours conditional writes"))
                if not settings.redis:
                    return checks
                subject = "queue"
                queued, workers, parked = await queue.health(cluster)
        except AstridError as error:
            return [*checks, (subject, "failed", str(error))]
        checks.append(("queue", "ok", f"{without_password(settings.redis)}; {queued:,} waiting"))
        if loads := [f"{worker.name} ({worker.busy} of {worker.slots} slots busy)" for worker in workers]:
            checks.append(("workers", "ok", first_few(loads, _NAMES_SHOWN)))
        else:
            checks.append(("workers", "warning", "none is running. Start one with `astrid worker`."))
        dead = [f"{record.summary.id}: {record.parked}" for record in parked[:_NAMES_SHOWN]]
        dead += [f"and {len(parked) - _NAMES_SHOWN:,} more"] if len(parked) > _NAMES_SHOWN else []
        return [*checks, *(("dead task", "warning", line) for line in dead)]

    async def health(self, settings: ClusterSettings) -> dict[str, object]:
        from astrid.host.cluster import queue
        from astrid.host.cluster.connection import open_cluster

        try:
            async with open_cluster(settings) as cluster:
                queued, workers, parked = await queue.health(cluster)
        except AstridError as error:
            return {"error": str(error)}
        # Only numbers, as anyone who can write to Redis could put words for the model into a name or a reason.
        slots = {"slots": sum(it.slots for it in workers), "busy_slots": sum(it.busy for it in workers)}
        return {"queued": queued, "workers": len(workers), **slots, "dead_tasks": len(parked)}

    async def clean_up(self, settings: ClusterSettings, days: int, everyone: bool, agree: Callable[[str], bool]) -> str:
        from astrid.host.cluster.cleanup import clean_up
        from astrid.host.cluster.connection import open_cluster

        async with open_cluster(settings) as cluster:
            return await clean_up(cluster, days, everyone, agree)
