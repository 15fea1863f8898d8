"""Builds Megatron-Core's model for Transformers' weights. Start at `build.py`."""
