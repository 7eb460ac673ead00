"""The names that `import astrid` gives. The events are the very ones that the front ends draw."""

from astrid.api.result import Denial, Result
from astrid.api.session import Session, open_session
from astrid.core.errors import AstridError, ToolError, UsageError
from astrid.core.events import (
    MAIN,
    Answer,
    Approval,
    CallOutput,
    CallStarted,
    Delta,
    Entry,
    Outcome,
    Picked,
    Question,
    Remark,
    Retrying,
    Spawned,
    Status,
)
from astrid.core.messages import Reply, ToolResult, Usage, UserMessage

__all__ = [
    "MAIN", "Answer", "Approval", "AstridError", "CallOutput", "CallStarted", "Delta", "Denial", "Entry", "Outcome",
    "Picked", "Question", "Remark", "Reply", "Result", "Retrying", "Session", "Spawned", "Status", "ToolError",
    "ToolResult", "Usage", "UsageError", "UserMessage", "open_session",
]  # fmt: skip
