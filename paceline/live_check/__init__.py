"""Runs the real layout with a small random model, for `paceline check --live`."""
