"""Records what a run does, in its folder and for other tools."""
