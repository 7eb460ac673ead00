"""What may have to be asked before a session opens: trust, a key, or whether to fork."""

from collections.abc import Callable
from dataclasses import replace

from astrid.core.errors import AstridError, MissingKeyError, SessionBusyError
from astrid.core.events import Remark
from astrid.runtime.options import Options
from astrid.runtime.trust import untrusted
from astrid.tui.dialogs.base import Question
from astrid.tui.dialogs.picker import Picker
from astrid.tui.dialogs.review import Confirm
from astrid.tui.dock import Dock
from astrid.tui.link import Link


async def ask_trust(dock: Dock, options: Options) -> None:
    if project := await untrusted(options):
        files = {str(path): text for path, text in project.files.items()}
        note = "These files change what astrid does here. If they change, you are asked again."
        if await dock.ask(Confirm("Trust this project?", files, note, "trust them", "go on without them")):
            await project.accept()


async def open_link(dock: Dock, options: Options, say: Callable[[Remark], None]) -> Link:
    """If the user backs out of a way round an error, that error is raised."""
    while True:
        try:
            return await Link.open(options)
        except MissingKeyError as error:
            say(Remark(str(error)))
            if not await _log_in(dock, options, say):
                raise
        except SessionBusyError:
            texts = {"This session is open in another astrid.": "A fork is a copy that goes its own way from here."}
            if not await dock.ask(Confirm("Fork it?", texts, "The original is left as it is.", "fork", "cancel")):
                raise
            options = replace(options, fork=True)


async def _log_in(dock: Dock, options: Options, say: Callable[[Remark], None]) -> bool:
    from astrid.runtime.login import PROVIDERS, log_in

    names = list(PROVIDERS)
    while (index := await dock.ask(Picker("Choose a provider", [(name, "") for name in names]))) is not None:
        note = "Paste it here. It is checked, then kept in your keyring or a private file."
        while key := await dock.ask(Question(f"API key for {names[index]}", note, hidden=True)):
            say(Remark("Checking the key…"))
            try:
                say(Remark(await log_in(names[index], key, options.workspace)))
            except AstridError as error:
                say(Remark(str(error), "error"))
            else:
                return True
    return False
