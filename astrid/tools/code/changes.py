"""Which of the workspace's files changed between two looks, whoever changed them."""

from __future__ import annotations

import asyncio
import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from astrid.core.errors import ToolError
from astrid.tools.ripgrep import ripgrep

if TYPE_CHECKING:
    from astrid.tools.desk import Desk

CREATED, CHANGED, DELETED = 1, 2, 3  # as the protocol numbers them
Stamps = dict[bytes, tuple[int, int]]


class Changes:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._stamps: Stamps | None = None

    async def since_last_look(self) -> dict[Path, int]:
        """Ignored files are not looked at. The first look finds nothing."""
        names: list[bytes] = []

        def take(line: bytes) -> bool:
            names.append(line)
            return True

        try:
            await ripgrep(self._desk, self._desk.root, ["--files", "./"], take)
        except ToolError:
            return {}  # the edited file can still be checked
        return await asyncio.to_thread(self._compare, names)

    def _compare(self, names: list[bytes]) -> dict[Path, int]:
        root, now = self._desk.root, Stamps()
        for name in names:
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(bytes(root), name))
                now[name] = status.st_ctime_ns, status.st_size
        before, self._stamps = now if self._stamps is None else self._stamps, now
        return {
            root / os.fsdecode(name): DELETED if name not in now else CHANGED if name in before else CREATED
            for name, _ in before.items() ^ now.items()
        }
