"""Finding, building, loading and saving models. Start at `spec.py` and `families/base.py`."""
