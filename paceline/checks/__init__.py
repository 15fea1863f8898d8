"""Finds what would stop a run, before any costly work."""
