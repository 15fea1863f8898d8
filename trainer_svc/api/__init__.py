"""The trainer's gRPC services."""
