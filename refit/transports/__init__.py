"""A transport carries a version's buckets to a receiver."""
