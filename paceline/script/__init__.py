"""Trains from a script or a notebook: `paceline.train`."""
