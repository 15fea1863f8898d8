"""Runs one service on several ranks, which the rest of the code sees as one object."""
