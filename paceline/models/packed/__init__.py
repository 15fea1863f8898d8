"""Runs Transformers' own models on flat batches without padding, and over a paged cache."""
