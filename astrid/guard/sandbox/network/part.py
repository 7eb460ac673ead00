"""The network as a command sees it."""

from astrid.guard.sandbox.part import Part


class Network(Part):
    pass
