"""A teacher gives its logprob of each sampled token, for on-policy distillation."""
