"""Attention kernels, each with a plain torch reference."""
