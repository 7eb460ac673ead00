"""What outlasts a run: the database of sessions and schedules, and the checkpoints."""
