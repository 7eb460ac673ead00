"""An agent: its conversation, its mail, and the turns that it takes."""
