"""Which tools an agent has, and those that need the session itself."""
