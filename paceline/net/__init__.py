"""Holds the addresses, credentials, and the gRPC and HTTP plumbing that both services share."""
