"""Git worktrees in which an agent works apart from the user's files, and the way back for its changes."""

from astrid.runtime.worktrees.isolation import Worktree
from astrid.runtime.worktrees.tools import worktree_tools

__all__ = ["Worktree", "worktree_tools"]
