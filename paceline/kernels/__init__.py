"""Kernels that mix the tokens of a flat batch, each with a plain torch reference."""
