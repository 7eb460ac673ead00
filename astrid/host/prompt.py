"""What a client's input line needs: completions, the project's earlier prompts, and a saved draft."""

import asyncio
import contextlib
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from astrid.config.home import prompts_folder
from astrid.protocol import requests
from astrid.protocol.errors import AstridError
from astrid.protocol.requests import HISTORY_ENTRY_CHARACTERS, CommandInfo, HistoryEntry, SavedDraft
from astrid.protocol.text import valid, valid_throughout
from astrid.runtime.commands import available
from astrid.runtime.plugin import Plugin
from astrid.runtime.session import Session
from astrid.storage.prompt_history import StoredPrompt, add_prompt, lock_beside, read_prompts
from astrid.util.files import write_atomically

if TYPE_CHECKING:
    from astrid.host.file_index import FileIndex

MENTIONS = 24  # the most files, and the most MCP resources, that one completion offers


class DraftFile:
    """A locked file for one client's draft. With `restore`, it is one left by an earlier run, if any. Blocks."""

    def __init__(self, home: Path, workspace: Path, restore: bool) -> None:
        folder = prompts_folder(home, workspace)
        left, numbered = sorted(folder.glob("*.draft")), (folder / f"{number}.draft" for number in count())
        for path in chain(left if restore else (), (path for path in numbered if path not in left)):
            with contextlib.suppress(BlockingIOError):
                self._path, self._lock = path, lock_beside(path, wait=False)
                return

    def read(self) -> SavedDraft:
        try:
            return msgspec.msgpack.decode(self._path.read_bytes(), type=SavedDraft)
        except (OSError, ValueError, msgspec.DecodeError):
            return SavedDraft()

    def write(self, draft: SavedDraft) -> None:
        with contextlib.suppress(OSError):
            if draft.text.strip():
                write_atomically(self._path, msgspec.msgpack.encode(draft), 0o600)
            else:
                self._path.unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.close()


class PromptService:
    """Secrets are masked before anything is written. A file that is damaged or cannot be written stops nothing."""

    def __init__(self, session: Session) -> None:
        self._session, self._workspace = session, session.options.workspace
        self._redact = lru_cache(maxsize=16)(self._masked)  # a large paste is searched once, not at every save
        self._files: FileIndex | None = None

    async def handle(self, request: requests.Request[Any]) -> object:
        session = self._session
        match request:
            case requests.ListCommands():
                known = await asyncio.to_thread(available, session)
                return valid_throughout([CommandInfo(one.name, one.usage, one.summary, one.aliases) for one in known])
            case requests.ListModels(ask_provider):
                if ask_provider:
                    await session.models.names(session.status.model.partition("/")[0])
                return [name for names in session.models.listed.values() for name in names]
            case requests.CompleteArgument(command):
                return await self._arguments(command)
            case requests.CompleteMention(typed):
                return await self.mentions(typed)
            case requests.Redact(text):
                await session.workspace.learn_secrets()
                return await asyncio.to_thread(session.clean, text)
            case requests.GetHistory():
                return await asyncio.to_thread(self._history)
            case requests.AddToHistory(entry) if entry.text.strip() and len(entry.text) <= HISTORY_ENTRY_CHARACTERS:
                await session.workspace.learn_secrets()
                await asyncio.to_thread(self._add, entry)
        return None

    async def mentions(self, typed: str) -> list[tuple[str, str | None]]:
        from astrid.host.file_index import FileIndex

        workspace = self._session.workspace
        self._files = self._files or FileIndex(workspace.root, workspace.policy.may_read)
        paths = [(path, None) for path in await self._files.matches(typed, MENTIONS)]
        others = [found for plugin in self._session.plugins(Plugin) for found in plugin.complete_mention(typed).items()]
        return valid_throughout([*paths, *others[:MENTIONS]])

    async def open_draft(self, restore: bool) -> DraftFile | None:
        with contextlib.suppress(OSError):
            return await asyncio.to_thread(DraftFile, self._session.home, self._workspace, restore)
        return None

    async def save_draft(self, file: DraftFile | None, draft: SavedDraft) -> None:
        def masked() -> SavedDraft:
            known = self._session.redactor.known
            pastes = {token: self._redact(text, known) for token, text in draft.pastes.items()}
            return SavedDraft(self._redact(draft.text, known), pastes, draft.images)

        if file:
            await self._session.workspace.learn_secrets()
            await asyncio.to_thread(lambda: file.write(masked()))

    async def _arguments(self, name: str) -> list[str]:
        for command in available(self._session):
            if command.name == name and command.complete:
                with contextlib.suppress(AstridError):  # running the command says what is wrong
                    return [valid(option) for option in await command.complete(self._session)]
        return []

    def _masked(self, text: str, _known: frozenset[str]) -> str:
        """The known secrets are part of the cache's key."""
        return self._session.redactor.redact(text)

    def _history(self) -> list[HistoryEntry]:
        return [HistoryEntry(one.text, one.literal) for one in read_prompts(self._session.home, self._workspace)]

    def _add(self, entry: HistoryEntry) -> None:
        session = self._session
        prompt = StoredPrompt(session.redactor.redact(entry.text), entry.literal, session.id)
        add_prompt(session.home, self._workspace, prompt)
