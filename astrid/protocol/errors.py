"""Errors that people or models are meant to read. Each message names the cause and the way out."""


class AstridError(Exception):
    """Shown to the user as one line, never as a traceback."""

    exit_code = 1


class UsageError(AstridError):
    """A flag, a setting or an input is wrong."""

    exit_code = 2


class MissingKeyError(UsageError):
    """The chosen provider needs a key and none is at hand."""

    above_picker = ""  # how to say it where a list of providers follows

    @classmethod
    def with_ways(cls, problem: str, other_ways: str) -> "MissingKeyError":
        error = cls(f"{problem} Run `astrid login`, {other_ways}")
        error.above_picker = f"{problem} Choose a provider below, {other_ways}"
        return error


class DemoChosen(MissingKeyError):
    """Asked for a key, the user chose to see the demo."""


class SessionBusyError(UsageError):
    """Another astrid has this session open."""


class DisconnectedError(UsageError):
    """The session has closed, or its process has gone."""


class UnreachableError(AstridError):
    """One of a cluster's servers cannot be used just now."""


class ProviderError(AstridError):
    """The model could not be asked, and retrying will not help."""


class ProviderSetupError(ProviderError):
    """The provider refused the key or does not know the model."""

    exit_code = 2


class ContextOverflowError(ProviderError):
    """The history no longer fits the model's window."""

    exit_code = 3


class BudgetError(AstridError):
    """A cap on spending allows no more of the model's work."""

    exit_code = 3


class ToolError(Exception):
    """A call failed. The model reads the message and the turn goes on."""


def as_astrid_error(error: Exception) -> AstridError:
    """For whatever has been raised, the one line that the user gets."""
    if isinstance(error, AstridError):
        return error
    if isinstance(error, OSError):
        return AstridError(f"{error.filename or 'Input or output failed'}: {error.strerror or error}.")
    import traceback

    place = traceback.extract_tb(error.__traceback__)[-1]
    return AstridError(f"Internal error: {error!r} at {place.filename}:{place.lineno}. Saved sessions can be resumed.")
