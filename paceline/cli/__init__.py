"""The command line: arguments and display. Start at `commands.py`."""

from paceline.cli.commands import main

__all__ = ["main"]
