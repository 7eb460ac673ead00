"""Questions for the user: as a form where the editor has forms, and otherwise as a permission request."""

import asyncio
import os
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

from acp import RequestError, schema

from astrid.frontends.acp.updates import EditorTranscript, UpdateQueue, shown_diff, text_content
from astrid.frontends.common import Asked, ticked
from astrid.frontends.rendering import render
from astrid.protocol.dialogs import ChecklistDialog, ConfirmDialog, PickDialog, ShowFiles
from astrid.protocol.events import Answer, Approval, Labels, Option, Picked, Question
from astrid.protocol.text import fenced, literal
from astrid.protocol.wording import SCOPE_SUMMARIES

T = TypeVar("T")

NO = "no"
MOST_BUTTONS = 9


class EditorDialogs:
    """Whatever is not a clear yes is a no: a dismissal, an error, or an option that was not on offer."""

    def __init__(self, updates: UpdateQueue, transcript: EditorTranscript, forms: bool) -> None:
        self._forms = forms
        self._updates, self._transcript = updates, transcript
        self._requests: set[asyncio.Future[Any]] = set()

    def withdraw(self) -> None:
        for request in self._requests:
            request.cancel()

    async def answer(self, agent: str, asked: Asked) -> Answer | Picked | None:
        match asked:
            case Approval():
                return await self._approve(agent, asked)
            case Question():
                return await self._question(asked)
            case ConfirmDialog(title, texts, note, yes, no):
                return Picked() if await self._confirm(title, texts, note, yes, no) else None
            case ChecklistDialog(title, note, files):
                texts = {"Files": render(ShowFiles(files), "raw")} if files else {}
                return ticked(files) if await self._confirm(title, texts, note, "go ahead", "cancel") else None
            case PickDialog(_, choices) if len(choices) > MOST_BUTTONS and not self._forms:
                self._transcript.say(render(asked, "markdown"))
            case PickDialog(title, choices):
                options = tuple(Option(one.label, one.detail) for one in choices)
                picked = await self._question(Question("", title, options, labels=Labels(dismiss="cancel")))
                return Picked(words=choices[picked.options[0]].value) if picked.options else None
        return None

    async def _approve(self, agent: str, approval: Approval) -> Answer:
        calls = self._transcript.calls
        lines = [f"Risk: {approval.risk}.", *map(literal, approval.reasons)]
        lines += [f"A lasting yes grants: {literal(rule)}" for rule in approval.rules]
        fields = shown_diff(approval.diff, calls.root(agent)) if approval.diff else {}
        fields["content"] = [*fields.get("content", ()), text_content("\n\n".join(lines))]
        fields |= {"title": calls.title(agent, approval.tool, approval.title), "kind": calls.kind_of(approval.tool)}
        offers = [
            _offer(scope, SCOPE_SUMMARIES[scope].capitalize(), "allow_once" if scope == "once" else "allow_always")
            for scope in approval.scopes
        ]
        if call_id := calls.id_of(agent, approval.call_id):
            picked = await self._permit(call_id, fields, offers, "Deny")
            if picked and calls.id_of(agent, approval.call_id):
                self._updates.post(schema.ToolCallProgress(tool_call_id=call_id, status="in_progress"))
        else:
            picked = await self._choose(fields, offers, "Deny")
        return Answer(next((scope for scope in approval.scopes if scope == picked), None))

    async def _confirm(self, title: str, texts: dict[str, str], note: str, yes: str, no: str) -> bool:
        parts = [f"**{literal(name)}**\n\n{fenced(text)}" for name, text in texts.items()]
        fields = {"title": title, "content": [text_content("\n\n".join([*parts, literal(note)]))]}
        return bool(await self._choose(fields, [_offer("yes", yes.capitalize(), "allow_once")], no.capitalize()))

    async def _question(self, question: Question) -> Picked:
        title = f"{question.asker}: {question.title}" if question.asker else question.title
        labels = {str(at): ": ".join(filter(None, (one.label, one.detail))) for at, one in enumerate(question.options)}
        if self._forms:
            return await self._fill_in(question, title, labels)
        fields = {"title": title, "content": [text_content(question.markdown())] if question.document else None}
        offers = [_offer(key, label, "allow_once") for key, label in labels.items()]
        picked = await self._choose(fields, offers, question.labels.dismiss.capitalize())
        return Picked((int(picked),) if picked else ())

    async def _fill_in(self, question: Question, title: str, labels: dict[str, str]) -> Picked:
        options = [schema.EnumOption(const=key, title=label) for key, label in labels.items()]
        fields: dict[str, Any] = {}
        if question.several:
            items = schema.TitledMultiSelectItems(any_of=options)
            fields["choice"] = schema.ElicitationMultiSelectPropertySchema(title="Choices", items=items)
        elif options:
            fields["choice"] = schema.ElicitationStringPropertySchema(title="Choice", one_of=options)
        fields["words"] = schema.ElicitationStringPropertySchema(title=question.labels.write_title)
        mode = schema.ElicitationFormSessionMode(
            session_id=self._updates.session_id, requested_schema=schema.ElicitationSchema(properties=fields)
        )
        message = f"{question.markdown()}\n\n{title}".lstrip()
        await self._updates.flush()
        reply = await self._await(self._updates.client.create_elicitation(message, mode))
        if not isinstance(reply, schema.AcceptElicitationResponse) or not reply.content:
            return Picked()
        choice = reply.content.get("choice")
        chosen = choice if question.several and isinstance(choice, list) else [choice]
        return Picked(tuple(int(key) for key in labels if key in chosen), str(reply.content.get("words") or ""))

    async def _choose(self, fields: dict[str, Any], offers: Sequence[schema.PermissionOption], no: str) -> str | None:
        """A permission request needs a tool call, so a question that has none gets one of its own."""
        call_id, picked = f"question-{os.urandom(6).hex()}", None
        self._updates.post(schema.ToolCallStart(tool_call_id=call_id, status="pending", **fields))
        try:
            picked = await self._permit(call_id, fields, offers, no)
        finally:
            self._updates.post(
                schema.ToolCallProgress(tool_call_id=call_id, status="completed" if picked else "failed")
            )
        return picked

    async def _permit(
        self, call_id: str, fields: dict[str, Any], offers: Sequence[schema.PermissionOption], no: str
    ) -> str | None:
        updates, call = self._updates, schema.ToolCallUpdate(tool_call_id=call_id, status="pending", **fields)
        await updates.flush()
        options = [*offers, _offer(NO, no, "reject_once")]
        reply = await self._await(updates.client.request_permission(updates.session_id, call, options))
        picked = reply.outcome.option_id if reply and isinstance(reply.outcome, schema.AllowedOutcome) else None
        return picked if any(offer.option_id == picked for offer in offers) else None

    async def _await(self, asking: Awaitable[T]) -> T | None:
        self._requests.add(request := asyncio.ensure_future(asking))
        try:
            await asyncio.wait([request])
            return None if request.cancelled() else request.result()
        except (RequestError, ConnectionError, ValueError) as error:
            self._transcript.note(f"The editor gave no usable answer, which counts as a no: {error}")
            return None
        finally:
            request.cancel()
            self._requests.discard(request)


def _offer(option_id: str, name: str, kind: schema.PermissionOptionKind) -> schema.PermissionOption:
    return schema.PermissionOption(option_id=option_id, name=name, kind=kind)
