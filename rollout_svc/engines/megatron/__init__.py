"""Megatron's dynamic and static inference engines."""
