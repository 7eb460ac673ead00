"""A terminal coding agent that can be trusted alone."""

__version__ = "0.1.0"
