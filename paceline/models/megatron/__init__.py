"""Megatron-Core's GPTModel for Transformers' weights. Only `weight_map` needs no Megatron."""
