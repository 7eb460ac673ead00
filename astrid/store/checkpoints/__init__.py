"""Checkpoints around every step that can write, and a rewind that takes back only the agent's part.

One SQLite file for each workspace, in astrid's home, holds file contents by their hash, a manifest of the files as
last seen, and each step's changes. A difference from the manifest belongs to the steps that are open when it is
found, or to the user if none is.

docs/rewind.md lists what they cannot bring back.
"""

from astrid.store.checkpoints.session import Checkpoints
from astrid.store.checkpoints.store import forget_session

__all__ = ["Checkpoints", "forget_session"]
