"""The sandboxes for systems where bubblewrap cannot start."""
