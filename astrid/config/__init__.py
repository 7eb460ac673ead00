"""Settings and their layers."""
