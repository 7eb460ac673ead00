"""Reads server-sent events, as the HTML standard defines them. Only their data matters to the model APIs."""

import codecs
import io


class EventStream:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        self._after_return = False
        self._unfinished = io.StringIO()  # the line that has not ended yet
        self._data: list[str] = []

    def feed(self, chunk: bytes) -> list[str]:
        """The data of each event that this chunk completes, unless it is blank."""
        if not (text := self._decoder.decode(chunk)):
            return []
        rest = text.removeprefix("\n") if self._after_return else text  # the two halves of one CRLF
        self._after_return = text.endswith("\r")
        *lines, last = rest.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        if lines:
            lines[0], self._unfinished = self._unfinished.getvalue() + lines[0], io.StringIO()
        self._unfinished.write(last)
        events = []
        for line in lines:
            if line.startswith("data:"):
                self._data.append(line.removeprefix("data:").removeprefix(" "))
            elif not line:
                events.append("\n".join(self._data))
                self._data = []
        return [data for data in events if data.strip()]
