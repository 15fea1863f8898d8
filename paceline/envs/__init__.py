"""An environment turns one prompt into a scored group. `base.py` says how to add one."""
