"""The screen's colours, named by what they mean."""

from dataclasses import dataclass

from textual.theme import Theme


@dataclass(frozen=True)
class Palette:
    """Colours as `#rrggbb`. Every text colour must be readable on every background."""

    background: str
    surface: str  # behind the user's words and code
    border: str
    frame: str  # around a sub-agent
    text: str
    muted: str
    accent: str
    success: str
    warning: str
    error: str
    added: str  # behind a diff's lines
    removed: str
    added_word: str  # behind the words that changed within them, which are drawn in `text`
    removed_word: str
    keyword: str
    string: str
    number: str
    function: str
    comment: str
    dark: bool = True


DEFAULT = Palette(
    background="#14161c",
    surface="#1e212b",
    border="#3a4052",
    frame="#515a75",
    text="#d9dde7",
    muted="#939bb0",
    accent="#8fb4ff",
    success="#8fd19e",
    warning="#e8c37e",
    error="#f4929b",
    added="#172b22",
    removed="#331d24",
    added_word="#25543a",
    removed_word="#6b2c39",
    keyword="#c4a7f5",
    string="#a6d3a0",
    number="#eab18a",
    function="#86c7e8",
    comment="#939bb0",
)


def textual_theme(palette: Palette) -> Theme:
    """The palette for style sheets: Textual's usual variables, and `$muted`."""
    return Theme(
        name="astrid",
        primary=palette.accent,
        secondary=palette.muted,
        accent=palette.accent,
        foreground=palette.text,
        background=palette.background,
        surface=palette.surface,
        panel=palette.surface,
        success=palette.success,
        warning=palette.warning,
        error=palette.error,
        dark=palette.dark,
        variables={
            "muted": palette.muted,
            "text": palette.text,
            "text-muted": palette.muted,
            "border": palette.border,
            "border-blurred": palette.border,
        },
    )
