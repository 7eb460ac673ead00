"""What a client on another machine may ask of a session. All else could leave the worker's limits or touch its home."""

import hashlib
import os
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from astrid.host import wire
from astrid.protocol import requests
from astrid.protocol.dialogs import Dialog
from astrid.protocol.errors import UsageError
from astrid.protocol.events import Answer, Approval, Entry, Question
from astrid.protocol.requests import COMMAND_FORM, Request
from astrid.protocol.updates import Snapshot

COMMANDS = frozenset(
    {"help", "status", "tools", "cost", "usage", "context", "compact", "summary", "effort", "rename", "copy"}
    | {"jobs", "background", "agents", "pause", "queue", "btw", "plan", "goal", "diff", "review"}
    | {"mode"}  # the session itself refuses one that is looser than its worker's
)
_ACCEPTED_UNCHANGED = (
    *(wire.Attach, wire.Close, requests.Describe, requests.GetTranscript, requests.WaitForTurn, requests.Redact),
    *(requests.CancelTurn, requests.StopSession, requests.TakeBack, requests.AttachDocuments),
    *(requests.ListCommands, requests.CompleteMention, requests.SearchChoices, requests.PreviewChoice),
    *(requests.GetFileDiff, requests.ListChanges),
)
_SCOPES = ("once", "session")
_WAY_OUT = "`astrid sessions pull` brings it to this machine."


def permitted(request: Request[Any]) -> Request[Any]:
    """The request as the session is to get it. Raises `UsageError`."""
    match request:
        case requests.SendMessage(key=key):
            return replace(request, key=key or os.urandom(8).hex(), relayed=True)
        case requests.RunCommand(text):
            form = COMMAND_FORM.fullmatch(text.strip())
            if not form or form[1].lower() not in COMMANDS:
                name = f"/{form[1]}" if form else "A shell command"
                raise UsageError(f"{name} is not available in a session on a worker. {_WAY_OUT}")
            if re.search(r"(?<!\w)@", text):
                raise UsageError("On a worker, a command cannot mention a file with @. Mention it in a message.")
        case requests.Respond(answer=Answer() as answer) if _lasts(answer):
            raise UsageError("On a worker, an approval can be given once or for the session, but not for longer.")
        case requests.CompleteArgument(command) if command in COMMANDS:
            pass
        case _ if not isinstance(request, (requests.Respond, *_ACCEPTED_UNCHANGED)):
            raise UsageError(f"That is not available in a session on a worker. {_WAY_OUT}")
    return request


def as_offered(entry: Entry) -> Entry:
    """An approval without the ways to say yes that the worker would refuse."""

    def limited(approval: Approval) -> Approval:
        scopes = tuple(scope for scope in approval.scopes if scope in _SCOPES)
        following = tuple(map(limited, approval.following))
        return replace(approval, scopes=scopes, offers_to_stop_asking=False, following=following)

    return replace(entry, event=limited(entry.event)) if isinstance(entry.event, Approval) else entry


def _lasts(answer: Answer) -> bool:
    return answer.stop_asking or answer.scope not in (None, *_SCOPES) or any(map(_lasts, answer.following))


class ShownDigests:
    """Digests of the approvals, questions and dialogs that passed one end of a tunnel.

    Whoever can write to Redis could change what a client is shown, so an answer counts only if both ends agree.
    """

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}
        self._attaching: set[int] = set()  # the calls whose response is a snapshot

    def from_client(self, number: int, request: Request[Any]) -> str:
        """The digest of what the request answers, if it is an answer."""
        if isinstance(request, wire.Attach):
            self._attaching.add(number)
        else:
            self._attaching.discard(number)  # the numbers start again with each connection
        return self._digests.get(request.id, "") if isinstance(request, requests.Respond) else ""

    def from_host(self, line: bytes) -> None:
        message = wire.decode(line, wire.FromHost)
        if isinstance(message, wire.Response) and message.id in self._attaching and not message.failure:
            message = wire.decode(message.value, Snapshot)
        updates = [message]
        if isinstance(message, Snapshot):
            updates = [*message.entries, *message.warnings, *message.in_progress, *message.asked, *message.dialogs]
        for update in updates:
            if isinstance(asked := update.event if isinstance(update, Entry) else update, Approval | Question | Dialog):
                digest = hashlib.sha256(msgspec.json.encode(asked)).hexdigest()
                if self._digests.setdefault(asked.id, digest) != digest:
                    self._digests[asked.id] = ""  # nobody can tell which of the two the user read
