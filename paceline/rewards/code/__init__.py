"""The `code` reward: `reward.py` runs the tests that `cases.py` reads, in `sandbox.py`."""
