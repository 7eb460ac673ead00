"""The signed log of every decision and outcome."""

from astrid.guard.audit.entries import Entry
from astrid.guard.audit.reading import read_entries
from astrid.guard.audit.recorder import Audit

__all__ = ["Audit", "Entry", "read_entries"]
