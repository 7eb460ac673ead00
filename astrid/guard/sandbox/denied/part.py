"""Keeps the files that a deny rule names from every program."""

from astrid.guard.sandbox.part import Part


class DeniedReads(Part):
    pass
