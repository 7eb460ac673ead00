"""Checkpoints around every step that can write, and a rewind that takes back only the agent's part.

One SQLite file for each workspace, in astrid's home, holds file contents by their hash, a manifest of the files as
last seen, and each step's changes. A difference from the manifest belongs to the steps that are open when it is
found, or to the user if none is.

The limits, which the manual must state:

- A command's changes are not held inside any `.git`, astrid's home or an ignored folder (even for a tracked file),
  outside the workspace and its added folders, or for a pipe, socket or device, an unreadable file or folder, a file
  over `file_bytes`, or an ignored file of `ignored_file_bytes` or more. Only `.gitignore` files say what is ignored.
  A file tool's edit is held wherever it is. A rewind never overwrites or deletes what it could not bring back.
- A file that a command moves in from a place not held is rewound only if chosen. It is told by an old mtime, or by
  something not held going in the same step. An ignored folder or a `.git` that a command made or moved stays, as do
  the folders around it.
- Past `files` entries, or half of `store_bytes` to read at once, a folder's commands get no checkpoints for the rest
  of the session, from the command that crossed the cap. There is one warning, and file-tool edits are still held.
- Steps go after `keep_days`, and oldest first, with a warning, when the store passes `store_bytes`. The latest turn
  and the manifest are kept even then.
- What the user saves while a command runs counts as that command's. What changes during a background job, during
  another astrid's command, or after a kill in mid-command is uncertain, and is rewound only if chosen.
- Bytes, modes, links and folders come back. Times, owners, extended attributes and hard links do not.
- Merging needs `git`. It is by lines: binary files, and changes to the same or adjacent lines, are conflicts.
- Secret files are held unencrypted, like any other, so that they can come back. They are never shown.
- Without inotify (macOS, network disks) every command costs two walks of the folder. With it, files past an eighth of
  the user's watches are watched by folder alone, which misses a write through a new hard link in a place not held.
- Never run on macOS.
"""

from astrid.store.checkpoints.session import Checkpoints
from astrid.store.checkpoints.store import forget_session

__all__ = ["Checkpoints", "forget_session"]
