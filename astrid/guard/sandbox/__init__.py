"""Confines commands with the kernel's help: bubblewrap or Landlock on Linux, Seatbelt on macOS."""

from astrid.guard.sandbox.plan import Launch
from astrid.guard.sandbox.sandbox import Sandbox

__all__ = ["Launch", "Sandbox"]
