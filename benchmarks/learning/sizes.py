"""Sizes the model, the problems and the batches. Without a GPU they shrink, to try the script."""

import torch

ON_GPU = torch.cuda.is_available()

HIDDEN_SIZE, LAYERS, HEADS, MLP_SIZE = (768, 8, 6, 2560) if ON_GPU else (64, 3, 2, 128)
LENGTHS = range(3, 21) if ON_GPU else range(2, 6)
"""A problem has one of these numbers of operations."""
MISTAKE_RATE = 0.12 if ON_GPU else 0.25
"""This share of pre-training's lines is wrong, which caps the pre-trained model's accuracy."""
HELD_OUT = 1024 if ON_GPU else 128
PROMPTS, GROUP = (32, 8) if ON_GPU else (8, 8)

# An operation takes 6 characters of a prompt and 8 of a solution, and a token is a character.
MAX_NEW_TOKENS = 8 * (LENGTHS[-1] + 1)
MAX_LENGTH = 6 * (LENGTHS[-1] + 1) + MAX_NEW_TOKENS
