"""The `[keys]` setting. A key that the user binds to an action is translated to that action's default key."""

import re
from collections.abc import Mapping

from textual.events import Key

from astrid.protocol.wording import did_you_mean

# The default keys of the actions that the app itself handles. Comments describe those that `PURPOSES` leaves out.
_APP = {
    "send": "enter",  # send the draft, or steer the running turn
    "interrupt_or_rewind": "escape",
    "next_mode": "shift+tab",
    "clear_or_quit": "ctrl+c",
    "toggle_details": "ctrl+o",
    "background": "ctrl+b",
    "find": "ctrl+s",
    "suspend": "ctrl+z",  # suspend astrid, but not its commands
    "page_up": "pageup",  # scroll up
    "page_down": "pagedown",  # scroll down
}
# These actions are optional, so the user may rebind their keys without giving them new ones.
_PROMPT = {
    "search_history": "ctrl+r",
    "open_editor": "ctrl+g",
    "paste_image": "ctrl+v",
    "expand_paste": "alt+e",
    "queue": "ctrl+q",
    "dashboard": "ctrl+t",
    "complete": "tab",  # take a completion, or select a sub-agent
    "up": "up",  # move up a row, or to an earlier prompt
    "down": "down",  # move down a row, or to a later prompt
    "left": "left",  # move back a character
    "right": "right",  # move on a character
    "word_left": "alt+b",  # move back a word
    "word_right": "alt+f",  # move on a word
    "line_start": "ctrl+a",  # move to the start of the line
    "line_end": "ctrl+e",  # move to the end of the line
    "kill_word_left": "ctrl+w",  # cut the word before
    "kill_word_right": "alt+d",  # cut the word after
    "kill_to_start": "ctrl+u",  # cut to the start of the line
    "kill_to_end": "ctrl+k",  # cut to the end of the line
    "yank": "ctrl+y",  # put back the last cut
    "undo": "ctrl+underscore",
}
ACTIONS = {"newline": "ctrl+j", **_PROMPT, **_APP}
PURPOSES = {
    "newline": "add a line",
    "search_history": "search earlier prompts",
    "open_editor": "write in your own editor",
    "paste_image": "paste an image",
    "queue": "send after this turn",
    "expand_paste": "expand a folded paste",
    "undo": "undo an edit to the draft",
    "next_mode": "go to the next mode",
    "interrupt_or_rewind": "interrupt; twice, rewind",
    "toggle_details": "expand or fold output",
    "find": "search the transcript",
    "background": "background a command",
    "dashboard": "show all sessions",
    "clear_or_quit": "interrupt or clear; twice, quit",
}
_MODIFIERS = {"alt", "ctrl", "shift", "super"}
_NAMED = re.compile(r"enter|escape|tab|backspace|delete|insert|home|end|page(up|down)|up|down|left|right|f([1-9]|1\d)")
_INDISTINGUISHABLE = {"ctrl+m": "enter", "ctrl+i": "tab", "ctrl+h": "backspace"}
# The letter that a US keyboard has in the same place, for terminals that do not report it.
US_KEYS = {
    letter: us_letter
    for layout in (
        "йцукенгшщзфывапролдячсмить",  # Russian
        " ςερτυθιοπασδφγηξκλζχψωβνμ",  # Greek
        "  קראטוןםפשדגכעיחלךזסבהנמצ",  # Hebrew
        "           і              ",  # Ukrainian, where it differs from Russian
    )
    for letter, us_letter in zip(layout, "qwertyuiopasdfghjklzxcvbnm", strict=True)
    if letter != " "
}


class Keymap:
    def __init__(self, chosen: Mapping[str, object]) -> None:
        """`chosen` maps an action's name to the user's key or keys."""
        self.problems: list[str] = []
        self._bindings: dict[str, str] = {}
        for name, keys in chosen.items():
            try:
                self._bind(name, keys if isinstance(keys, list | tuple) else [keys])
            except ValueError as error:
                self.problems.append(f"`keys.{name}` is ignored: {error}")
        for name, key in ACTIONS.items():
            if name not in _PROMPT and key in self._bindings and key not in self._bindings.values():
                self.problems.append(f"`[keys]` is ignored: it takes {key} from `{name}`. Give `{name}` another key.")
                self._bindings = {}

    def translate(self, key: Key) -> Key:
        if key.key not in self._bindings:
            return key
        translated = Key(self._bindings[key.key], None)
        translated.time = key.time
        return translated

    def describe(self) -> str:
        """`purposes` as Markdown."""
        return "**Keys:** " + " · ".join(f"`{key}` {purpose}" for key, purpose in self.purposes().items())

    def purposes(self) -> dict[str, str]:
        """What the main keys do, with the user's bindings."""
        chosen = {usual: key for key, usual in reversed(self._bindings.items())}
        keys = {name: chosen.get(key, key).replace("underscore", "_") for name, key in ACTIONS.items()}
        unbound = self._bindings.keys() - self._bindings.values()  # usual keys that now do something else
        rows = {keys[name]: purpose for name, purpose in PURPOSES.items() if ACTIONS[name] not in unbound}
        return {"/": "commands", "@": "attach a file", "!": "run a shell command"} | rows

    def _bind(self, name: str, keys: list[object] | tuple[object, ...]) -> None:
        if name not in ACTIONS:
            hint = did_you_mean(name, ACTIONS) or f" Use one of: {', '.join(ACTIONS)}."
            raise ValueError(f"there is no such action.{hint}")
        normalized = [_key_name(key) for key in keys]
        if taken := next((key for key in normalized if key in self._bindings), None):
            raise ValueError(f"{taken} is given to two actions. Keep one.")
        self._bindings |= dict.fromkeys(normalized, ACTIONS[name])


def _key_name(key: object) -> str:
    """Validate a key from the settings, and return Textual's name for it."""
    *modifiers, last = str(key).lower().replace(" ", "").split("+")
    last = "escape" if last == "esc" else last
    normalized = "+".join([*sorted(set(modifiers)), last])
    types_text = re.fullmatch(r"[a-z0-9]|space", last)
    if not isinstance(key, str) or set(modifiers) - _MODIFIERS or not (types_text or _NAMED.fullmatch(last)):
        raise ValueError(f'{key!r} is not a key. Write it as "ctrl+t", "alt+enter" or "f2".')
    if types_text and set(modifiers) <= {"shift"}:
        raise ValueError(f"{normalized} is needed for typing. Add ctrl or alt.")
    if normalized in _INDISTINGUISHABLE:
        raise ValueError(f"terminals send {normalized} as {_INDISTINGUISHABLE[normalized]}. Choose another key.")
    return normalized
