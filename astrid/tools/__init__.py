"""File, search and shell tools."""
