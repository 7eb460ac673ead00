"""The vocabulary that every layer shares. Nothing here decides anything."""
