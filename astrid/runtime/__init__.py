"""Sessions, the gate and slash commands: all that a front end sees."""
