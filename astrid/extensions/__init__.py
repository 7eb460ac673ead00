"""What plugs in: MCP servers, hooks, skills and capsules."""
