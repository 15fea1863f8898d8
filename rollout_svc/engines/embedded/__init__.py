"""The embedded engine, which runs Transformers' own models."""
