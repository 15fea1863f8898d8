"""Small helpers for devices and their memory."""
