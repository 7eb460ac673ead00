"""What may run, and within which walls."""
