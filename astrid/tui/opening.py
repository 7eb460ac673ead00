"""What may have to be asked before a session opens: trust, a key, or whether to fork."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from astrid.core.errors import AstridError, DemoChosen, MissingKeyError, SessionBusyError
from astrid.core.events import Remark
from astrid.runtime.options import Options
from astrid.runtime.trust import untrusted
from astrid.tui.dialogs.base import Question
from astrid.tui.dialogs.picker import Picker
from astrid.tui.dialogs.review import Confirm
from astrid.tui.dock import Dock
from astrid.tui.link import Link

DEMO, LOCAL = KEYLESS = ("See the demo", "a scripted minute; needs no key"), ("Use a local model", "needs no key")
LOCAL_ADVICE = (
    "Start its server, then run `astrid --model ollama/MODEL`. Any other server that speaks OpenAI's or "
    "Anthropic's format goes under [providers] in config.toml."
)


async def ask_trust(dock: Dock, options: Options) -> bool:
    """Whether something was trusted just now."""
    if project := await untrusted(options):
        files = {str(path): text for path, text in project.files.items()}
        note = "These files change what astrid does here. If they change, you are asked again."
        if await dock.ask(Confirm("Trust this project?", files, note, "trust them", "go on without them")):
            await project.accept()
            return True
    return False


async def open_link(dock: Dock, options: Options, say: Callable[[Remark], None]) -> Link:
    """If the user backs out of a way round an error, that error is raised."""
    while True:
        try:
            return await Link.open(options)
        except MissingKeyError as error:
            say(Remark(str(error)))
            if not await ask_key(dock, options, say):
                raise
        except SessionBusyError:
            texts = {"This session is open in another astrid.": "A fork is a copy that goes its own way from here."}
            if not await dock.ask(Confirm("Fork it?", texts, "The original is left as it is.", "fork", "cancel")):
                raise
            options = replace(options, fork=True)


async def ask_key(
    dock: Dock, options: Options, say: Callable[[Remark], None], more: Sequence[tuple[str, str]] = ()
) -> bool:
    from astrid.runtime.login import PROVIDERS, log_in

    items = [*more, *((name, "") for name in PROVIDERS)]
    while (index := await dock.ask(Picker("Choose a provider", items))) is not None:
        if items[index] == DEMO:
            raise DemoChosen("Run `astrid demo`.")
        if items[index] == LOCAL:
            say(Remark(LOCAL_ADVICE))
            continue
        name = items[index][0]
        note = "Paste it here. It is checked, then kept in your keyring or a private file."
        while key := await dock.ask(Question(f"API key for {name}", note, hidden=True)):
            say(Remark("Checking the key…"))
            try:
                say(Remark(await log_in(name, key, options.workspace)))
            except AstridError as error:
                say(Remark(str(error), "error"))
            else:
                return True
    return False
