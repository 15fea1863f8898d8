"""Carries each version of the weights from one sender to many receivers. See docs/refit.md."""
