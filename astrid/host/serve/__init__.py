"""`astrid serve`: one process that runs the schedules of several workspaces and the plugins' services."""
