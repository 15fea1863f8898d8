"""The command line: arguments and display. Start at `app.py`."""

from paceline.cli.app import main

__all__ = ["main"]
