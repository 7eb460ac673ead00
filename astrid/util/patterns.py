"""Regular expressions that are compiled on first use. Those of the modules that every launch loads would take 12 ms."""

import re
from typing import Any, AnyStr, cast


class _LazyPattern:
    def __init__(self, source: str | bytes, flags: int) -> None:
        self._source, self._flags = source, flags

    def __getattr__(self, name: str) -> Any:
        found = self.__dict__[name] = getattr(re.compile(self._source, self._flags), name)
        return found


def lazy_pattern(source: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Use its methods. The functions of `re` do not accept it."""
    return cast(re.Pattern[AnyStr], _LazyPattern(source, flags))
