"""Packs a step's groups into micro-batches without padding."""
