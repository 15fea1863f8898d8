"""Parses the command line and displays results. Start at `commands.py`."""

from paceline.cli.commands import main

__all__ = ["main"]
