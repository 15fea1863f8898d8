"""The trainer service. Start reading at `loop.py`."""
