"""The inference engines, which decode tokens. Start at `base.py`."""
