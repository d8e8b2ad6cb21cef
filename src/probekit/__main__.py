"""`python -m probekit`."""

from probekit.cli.main import program

program()
