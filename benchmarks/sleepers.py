"""A loss and a reward that cost time and no CPU. Apart, so that a reward process needs no torch."""

import time

LEARN_EACH, SCORE = 0.8e-3, 0.04


def loss(tokens):
    time.sleep(LEARN_EACH * len(tokens.logprobs))
    return -tokens.logprobs * tokens.advantages


def reward(completion_ids, **columns):
    time.sleep(SCORE)
    return [float(len(ids)) for ids in completion_ids]
