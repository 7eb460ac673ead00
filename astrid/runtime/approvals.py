"""Questions for the user. Whoever asks awaits the answer."""

import asyncio

from astrid.core.errors import UsageError
from astrid.core.events import Answer, Approval, Settled
from astrid.runtime.journal import Journal


class Approvals:
    def __init__(self, journal: Journal, attended: bool) -> None:
        self.attended = attended
        self.queue = asyncio.Lock()  # one question at a time, since an answer may settle those behind it
        self._journal = journal
        self._open: dict[str, tuple[Approval, asyncio.Future[Answer]]] = {}

    async def ask(self, agent: str, approval: Approval) -> Answer:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._open[approval.id] = (approval, answer)
        try:
            self._journal.show(agent, approval)
            return await answer
        finally:
            del self._open[approval.id]
            self._journal.show(agent, Settled(approval.id))

    def answer(self, approval_id: str, answer: Answer) -> None:
        """An answer that comes after its question was withdrawn is dropped."""
        if approval_id in self._open:
            approval, waiting = self._open[approval_id]
            if answer.scope not in (None, *approval.scopes):
                raise UsageError(f"This approval takes {', '.join(approval.scopes)} or a denial.")
            if not waiting.done():
                waiting.set_result(answer)
