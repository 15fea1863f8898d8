"""Measures held-out accuracy against steps and seconds, for Paceline and for TRL."""
