"""Tracks the replicas, and routes each prompt to one of them."""
