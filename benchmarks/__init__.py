"""Measurements. docs/performance.md gives the method and the results of each."""
