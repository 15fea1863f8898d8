"""An engine decodes tokens. Start at `base.py`."""
