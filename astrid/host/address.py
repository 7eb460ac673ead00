"""Where an open session can be reached: a socket and a token, in a folder of astrid's home that no sandbox shows."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path


class Address:
    def __init__(self, home: Path, session_id: str) -> None:
        self._socket = home / "run" / f"{session_id}.sock"
        self._token = self._socket.with_suffix(".token")

    def listen(self) -> tuple[socket.socket, str]:
        """Returns the socket, and the token that a client must show. The caller must hold the session's lease."""
        self._socket.parent.mkdir(0o700, exist_ok=True)
        self.remove()  # a killed astrid leaves them behind
        token = os.urandom(24).hex()
        with open(os.open(self._token, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "w") as file:
            file.write(token)
        with self._new_socket() as (listener, name):
            listener.bind(name)
            self._socket.chmod(0o600)
            listener.listen(socket.SOMAXCONN)
        return listener, token

    def answers(self) -> bool:
        try:
            self.connect()[0].close()
        except (FileNotFoundError, ConnectionRefusedError):
            return False
        return True

    def connect(self) -> tuple[socket.socket, str]:
        """Raises `OSError` if nothing listens."""
        token = self._token.read_text()
        with self._new_socket() as (connection, name):
            connection.connect(name)
        return connection, token

    def remove(self) -> None:
        self._socket.unlink(missing_ok=True)
        self._token.unlink(missing_ok=True)

    async def until_removed(self) -> None:
        from astrid.host.file_watch import FileWatch

        paths = self._socket, self._token
        while True:
            with await asyncio.to_thread(FileWatch, paths) as files:  # first, so that no deletion is missed
                if not await asyncio.to_thread(lambda: all(map(os.path.exists, paths))):
                    return
                await files.changed()

    @contextlib.contextmanager
    def _new_socket(self) -> Iterator[tuple[socket.socket, str]]:
        """A socket's name may have about 100 bytes, so on Linux it is named through its open folder."""
        folder, new = os.open(self._socket.parent, os.O_RDONLY), socket.socket(socket.AF_UNIX)
        try:
            new.setblocking(False)
            yield new, f"/proc/self/fd/{folder}/{self._socket.name}" if sys.platform == "linux" else str(self._socket)
        except BaseException:
            new.close()
            raise
        finally:
            os.close(folder)


def listening(home: Path) -> list[str]:
    """The ids of the sessions that have a socket. Some may have been killed."""
    return [path.stem for path in (home / "run").glob("*.sock")]
