"""One file for each model family. `base.py` says what a family declares. Imports no torch."""
