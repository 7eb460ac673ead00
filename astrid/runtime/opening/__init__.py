"""All that comes before a session's first turn: settings, trust, a key, and who the main agent is."""
