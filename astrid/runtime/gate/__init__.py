"""The way of a tool call: judged, approved, run and made into a result."""
