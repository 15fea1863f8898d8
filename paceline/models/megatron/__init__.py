"""Megatron-Core's GPTModel for Transformers' weights. Only `names` works without Megatron."""
