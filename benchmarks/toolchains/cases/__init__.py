"""Every case, by name."""

from benchmarks.toolchains.cases import compiled, git, javascript, python

CASES = python.CASES | javascript.CASES | compiled.CASES | git.CASES
