"""`paceline view`: a local page of runs' rollouts and curves. Imports no torch."""
