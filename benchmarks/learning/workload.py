"""Sets the sizes that every run shares. Without a GPU they shrink, so that it can be tried."""

import torch

from benchmarks.learning.problems import Task

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"

TASK = Task(31, range(2, 10), range(2, 17)) if ON_GPU else Task(7, range(2, 5), range(2, 5))
HELD_OUT = TASK.sample(256 if ON_GPU else 64, "held out")
HELD_OUT_PROMPTS = frozenset(problem.prompt for problem in HELD_OUT)
EVAL_SAMPLES = 4
MAX_NEW_TOKENS, MAX_LENGTH = (208, 320) if ON_GPU else (56, 96)

WIDTH, LAYERS, HEADS, MLP_WIDTH = (1024, 8, 8, 2816) if ON_GPU else (64, 3, 2, 128)
PRETRAINING_BATCH, PRETRAINING_LR = (64, 4e-4) if ON_GPU else (16, 3e-3)

PROMPTS, GROUP = (32, 8) if ON_GPU else (4, 8)
STEPS, LR = (40, 5e-6) if ON_GPU else (10, 2e-4)
EVAL_EVERY = 10
COOL_DOWN = 2
"""Runs go on for this many steps more, as an asynchronous run samples nothing during its last."""
