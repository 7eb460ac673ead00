"""MCP servers as part of a session."""
