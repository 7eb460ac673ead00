"""The parts of the sandbox, in order."""

from astrid.guard.sandbox.denied.part import DeniedHistory, DeniedReads
from astrid.guard.sandbox.denied.writes import DeniedWrites
from astrid.guard.sandbox.fallback.part import Fallback
from astrid.guard.sandbox.git.part import Git
from astrid.guard.sandbox.home.part import Home
from astrid.guard.sandbox.network.part import Network
from astrid.guard.sandbox.own_files import OwnFiles
from astrid.guard.sandbox.withheld.part import Withheld

# Each sees the plan as those before it left it.
PARTS = (Home, OwnFiles, DeniedReads, DeniedWrites, Git, DeniedHistory, Network, Withheld, Fallback)
