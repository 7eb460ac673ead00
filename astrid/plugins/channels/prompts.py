"""How approvals, questions and plans read in a chat, and what the answers typed there mean."""

import re
from typing import get_args

from astrid.plugins.channels.channel import Button
from astrid.protocol.effects import Mode
from astrid.protocol.errors import UsageError
from astrid.protocol.events import Answer, Approval, Picked, Question
from astrid.protocol.messages import Diff
from astrid.protocol.text import fenced, literal, shortened

Asked = Approval | Question
DIFF_CHARACTERS = 12_000
_YES, _NO = ("y", "yes", "ok", "approve", "allow"), ("n", "no", "deny", "skip")
_NO_WAY_OUT = "This session has only ever been in plan mode, and a chat cannot loosen that. Approve it in a terminal."


def code_of(asked_id: str) -> str:
    return asked_id[:8]


def is_plan(asked: Asked) -> bool:
    """Its options are modes, so picking one is more than an answer."""
    return isinstance(asked, Question) and bool(asked.document) and asked.options[0].label in get_args(Mode)


def show_diff(heading: str, diff: Diff, room: int = DIFF_CHARACTERS) -> str:
    """It is cut only at the end of a line, as redaction would not recognise half of a secret."""
    shown = diff.hunks if len(diff.hunks) <= room else diff.hunks[: diff.hunks.rfind("\n", 0, max(room, 0)) + 1]
    left_out = len(diff.hunks[len(shown) :].splitlines())
    note = f"**{left_out:,} more lines are not shown.** `astrid attach` shows them." if left_out else ""
    return "\n\n".join(filter(None, [heading, shown and fenced(shown.rstrip("\n"), "diff"), note]))


def show(asked: Asked, mode: Mode | None, has_buttons: bool) -> tuple[str, tuple[Button, ...]]:
    """`mode` is the one in which an approved plan would be carried out. The texts must have been redacted."""
    code, asker = code_of(asked.id), f" ({literal(asked.asker)})" if asked.asker else ""
    if isinstance(asked, Approval):
        parts = [f"**Allow {literal(asked.subject)}?**{asker} The risk is {asked.risk}.", fenced(asked.title)]
        parts += map(literal, asked.reasons)
        parts += [show_diff(literal(asked.diff.path), asked.diff)] if asked.diff else []
        buttons = [Button("Allow once", f"/approve {code}"), Button("Deny", f"/deny {code}")]
        hint = "Or reply to this message with yes, no, or your reason to deny it."
    elif is_plan(asked):
        parts = [f"**Approve this plan?** It would be carried out in {mode} mode." if mode else _NO_WAY_OUT]
        parts.append(asked.document)
        buttons = [*([Button("Approve", f"/approve {code}")] if mode else []), Button("Later", f"/deny {code}")]
        hint = "Or reply to this message with what should change."
    else:
        options = list(enumerate(asked.options, 1))
        listed = (f"{n}. {literal(': '.join(filter(None, (it.label, it.detail))))}" for n, it in options)
        parts = [f"**Question**{asker}: {literal(asked.title)}", asked.markdown(), "\n".join(listed)]
        buttons = [Button(shortened(it.label, 40) or str(n), f"/answer {code} {n}") for n, it in options]
        buttons.append(Button(asked.labels.dismiss.capitalize(), f"/deny {code}"))
        hint = f"Or reply to this message with {'numbers' if asked.several else 'a number'}, or in your own words."
    if not has_buttons:
        parts.append("\n".join(f"- {literal(button.label)}: `{button.command}`" for button in buttons))
    return "\n\n".join(filter(None, [*parts, hint])), tuple(buttons) if has_buttons else ()


def answer(asked: Asked, verb: str, words: str, mode: Mode | None) -> tuple[Answer | Picked, str]:
    """For `verb` "approve", "deny" or "answer". Returns the answer, and what to tell the chat."""
    if verb == "answer" and (isinstance(asked, Approval) or is_plan(asked)):
        if (word := words.lower().rstrip(".!")) in (*_YES, *_NO):
            verb, words = "approve" if word in _YES else "deny", ""
        else:
            verb = "deny"
    if isinstance(asked, Approval):
        return (Answer("once"), "Allowed once.") if verb == "approve" else (Answer(None, words), "Denied.")
    labels = [option.label for option in asked.options]
    if verb == "deny":
        return Picked(words=words), "Sent back." if words else "Skipped."
    if is_plan(asked):
        if mode not in labels:
            raise UsageError(_NO_WAY_OUT)
        return Picked((labels.index(mode),)), f"Approved, in {mode} mode."
    if verb == "approve" or not words:
        raise UsageError(f"That is a question. Answer it with /answer {code_of(asked.id)} and a number or some words.")
    if not re.fullmatch(r"[0-9]{1,2}([ ,]+[0-9]{1,2})*", words):
        return Picked(words=words), "Answered."
    picked = tuple(sorted({int(number) - 1 for number in re.findall("[0-9]+", words)}))
    if picked[0] < 0 or picked[-1] >= len(labels) or (len(picked) > 1 and not asked.several):
        raise UsageError(f"Pick {'numbers' if asked.several else 'one number'} from 1 to {len(labels)}.")
    return Picked(picked), f"Answered: {literal(', '.join(labels[index] for index in picked))}"
