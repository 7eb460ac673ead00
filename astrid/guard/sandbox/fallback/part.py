"""What Landlock and Seatbelt need besides their own rules."""

from astrid.guard.sandbox.part import Part


class Fallback(Part):
    pass
