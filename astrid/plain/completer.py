"""What Tab offers: commands, their arguments and `@` files."""

import re
from collections.abc import Sequence

from astrid.runtime.commands import available
from astrid.runtime.file_index import FileIndex, mention
from astrid.runtime.session import Session

FILES = 10


class Completer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._files = FileIndex(session.services.workspace, session.services.policy.may_read)

    async def __call__(self, before: str) -> tuple[str, Sequence[str]]:
        if found := re.search(r"(?<!\S)@(\S*)\Z", before):
            return found[0], [mention(path) for path in await self._files.matches(found[1], FILES)]
        commands = {f"/{name}": one for one in available(self._session) for name in (one.name, *one.aliases)}
        name, space, argument = before.partition(" ")
        if not space:
            return name, [known for known in commands if name and known.startswith(name)]
        complete = commands[name].complete if name in commands else None
        words = await complete(self._session) if complete else ()
        return argument, [word for word in words if word.startswith(argument)]
