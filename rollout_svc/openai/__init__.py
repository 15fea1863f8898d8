"""The OpenAI-compatible front, for `paceline serve` and for agents."""
