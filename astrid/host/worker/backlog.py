"""What is left to do in a session, worked out from its signed tasks and steps alone."""

import contextlib
import time
from collections.abc import Collection
from itertools import pairwise, takewhile
from typing import Self

from msgspec import Struct

from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.log import entries_of, read_steps
from astrid.host.cluster.queue import read_all
from astrid.host.cluster.records import TASK_BYTES, Step, Task
from astrid.host.cluster.signing import UnknownSignerError, UntrustedError, verify
from astrid.protocol.events import MAIN, Outcome, Spawned
from astrid.protocol.messages import Reply, ToolResult, UserMessage

# A task that could wait for ever could also be replayed once its session's log was cleaned up.
TASK_DAYS = 7
_ENDS = ("finished", "parked")
_RELEASES = (*_ENDS, "handover", "pushed")


async def read_tasks(cluster: Cluster, session: str, known: Collection[str] = ()) -> tuple[list[Task], str]:
    """The trusted ones whose keys are not `known`, oldest first. Also says why, if one has an unknown signer."""
    stored = await cluster.bucket.list(f"sessions/{session}/tasks")
    if large := next((it.key for it in stored if it.size > TASK_BYTES), None):
        raise UntrustedError(f"{large} is over the limit of {TASK_BYTES >> 20} MiB, so astrid did not write it.")
    keys = [it.key for it in stored if it.key.rpartition("/")[2] not in known]
    tasks, refusal = {}, ""
    for data in await read_all(cluster.bucket.get, keys):
        with contextlib.suppress(UntrustedError):
            try:
                task, _ = verify(data or b"", Task, cluster.trusted)
            except UnknownSignerError as error:
                refusal = f"No worker has accepted the task. {error}"
                continue
            if task.session == session and task.key and task.key not in known:
                tasks[task.key] = task
    return sorted(tasks.values(), key=lambda task: task.created), refusal


class Backlog(Struct, frozen=True):
    session: str
    tasks: list[Task]
    steps: list[Step]
    refusal: str  # of a task that only another worker can accept

    @classmethod
    async def read(cls, cluster: Cluster, session: str, secrets: Collection[bytes]) -> Self:
        """Raises `UntrustedError` for a step. Without a task that this worker accepts, no step is read."""
        tasks, refusal = await read_tasks(cluster, session)
        return cls(
            session, tasks, await read_steps(cluster, session, cluster.trusted, secrets) if tasks else [], refusal
        )

    @property
    def first(self) -> Task:
        """The one that says how to open the session: the latest with a workspace or settings."""
        return next((task for task in reversed(self.tasks) if task.files or task.flags), self.tasks[0])

    @property
    def pending(self) -> list[Task]:
        done = {key for step in self.steps for key in step.tasks} | self._message_keys
        return [task for task in self.tasks if task.key not in done]

    @property
    def lacks_entries(self) -> bool:
        """Whether a sender has seen more of the session than its log now has."""
        return any(task.after > len(entries_of(self.steps)) for task in self.pending)

    @property
    def is_cancelled(self) -> bool:
        return bool(self.pending) and self.pending[-1].cancels

    @property
    def has_expired(self) -> bool:
        return not self.steps and self.tasks[0].created < time.time() - TASK_DAYS * 86400

    @property
    def messages(self) -> list[UserMessage]:
        """Those that the model has not had, and that were not called off."""
        wanted = list(takewhile(lambda task: not task.cancels, reversed(self.pending)))[::-1]
        unread = [it for step in self._unfinished for it in step.unread] if wanted == self.pending else []
        messages = [*unread, *(UserMessage(task.text, key=task.key) for task in wanted if task.text)]
        read = self._message_keys
        return list({message.key: message for message in messages if message.key not in read}.values())

    @property
    def has_work(self) -> bool:
        return bool(self.pending or any(step.kind != "pushed" for step in self._unfinished))

    @property
    def is_held(self) -> bool:
        """Whether the last worker has not let go of the session. It is at work, or it has died."""
        return bool(self.steps) and self.steps[-1].kind not in _RELEASES

    @property
    def deaths(self) -> list[str]:
        """The workers that fell silent during the unfinished work, if the latest one has too."""
        silent = [one for one, other in pairwise(self._unfinished) if other.kind == "takeover"]
        return [step.worker for step in (*silent, *self._unfinished[-1:]) if step.kind not in _RELEASES]

    @property
    def open_turn(self) -> UserMessage | Reply | ToolResult | Spawned | Outcome | None:
        """The last event of work that must go on."""
        entries = entries_of(self.steps)
        moves = (it.event for it in reversed(entries) if it.agent == MAIN)
        last = next((it for it in moves if isinstance(it, UserMessage | Reply | ToolResult | Outcome)), None)
        if isinstance(last, Outcome) and last.stop != "done":
            return last if any(not (task.text or task.cancels) for task in self.pending) else None
        recent = entries_of(self._unfinished)
        ended = {it.agent for it in recent if isinstance(it.event, Outcome)}
        sub_agents = (it.event for it in recent if isinstance(it.event, Spawned) and it.agent not in ended)
        return next(sub_agents, None if isinstance(last, Outcome) else last)

    @property
    def _unfinished(self) -> list[Step]:
        return list(takewhile(lambda step: step.kind not in _ENDS, reversed(self.steps)))[::-1]

    @property
    def _message_keys(self) -> set[str]:
        return {it.event.key for it in entries_of(self.steps) if isinstance(it.event, UserMessage)}
