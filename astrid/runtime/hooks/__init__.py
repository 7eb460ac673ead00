"""The user's hooks, fired around calls and turns."""
