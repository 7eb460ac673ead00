"""`python -m astrid`."""

from astrid.cli.main import main

main()
