"""The Transformers learner, sharded by FSDP2 on several ranks."""
