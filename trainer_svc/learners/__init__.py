"""A learner holds one rank's part of the model and its optimizer. Start at `base.py`."""
