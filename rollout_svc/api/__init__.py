"""A replica's gRPC services."""
