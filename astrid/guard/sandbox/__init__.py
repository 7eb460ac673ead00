"""Confines commands with the kernel's help: bubblewrap or Landlock on Linux, Seatbelt on macOS."""
