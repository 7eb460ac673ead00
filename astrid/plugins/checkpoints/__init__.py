"""Records which files the agent changed and what they contained before, and rewinds only those changes.

`session.py` is what the rest of astrid calls. The work happens in a separate process, the recorder (`service.py`):

- On Linux the kernel pauses each of the agent's programs just before it changes a file. `observer.py` works out which
  paths are affected, and `recorder.py` saves their old content. A change that the kernel did not report in this way
  is someone else's. `program.py` starts those programs, and `open_files.py` notices another writer of the same file.
- A file that is too large to copy is kept as a link (`large_files.py`), or else the write is refused (`loss_guard.py`).
- Where writes cannot be observed, `scanner.py` compares the tree before and after a call. It cannot tell who wrote, so
  what it finds is marked uncertain, and is only rewound if the user asks for it.
- File tools name their files beforehand (`observer.py`). A merge has the recorder write them too (`batch.py`).

All of it goes into one SQLite file for each workspace (`store.py`, `change_log.py`). `undo.py` works out from that
what a rewind must write, and `rewind.py` writes it.

A step is one tool call, hook or MCP server, for as long as it can change files.
"""
