"""vLLM's engine core, stepped in the replica's own process."""
