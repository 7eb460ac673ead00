"""Git inside the sandbox."""
