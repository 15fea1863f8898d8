"""A discrete-event simulator of a run, around the real scheduler. See docs/simulation.md."""
