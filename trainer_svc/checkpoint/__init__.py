"""Writes, verifies, resumes and exports checkpoints."""
