"""Measurements. README.md gives the method of each, and docs/performance.md the results."""
