"""Loads users' rewards, agents and losses, and keeps their code as the run found it."""
