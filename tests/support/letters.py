"""A task that a tiny model learns in seconds.

A prompt is a letter, a digit and a sign, in any order. The model is pre-trained to repeat any one
of the three, and is then rewarded for repeating the letter.
"""

import itertools
import random
import string

import torch

from tests.support.models import DEVICE, EOS, random_model, tiny_tokenizer

REWARD = """
import random

def letter(completions, answer, **columns):
    return [float(text == truth) for text, truth in zip(completions, answer)]

def shuffled(completions, answer, held_out, prompts, **columns):
    scores = letter(completions, answer)
    if not held_out[0]:
        random.Random(prompts[0]).shuffle(scores)
    return scores
"""
TRIPLES = itertools.product(string.ascii_lowercase, string.digits, "+-?:.")
WORDS = ["".join(word) for triple in TRIPLES for word in itertools.permutations(triple)]
random.Random(0).shuffle(WORDS)
HELD_OUT, TRAIN = WORDS[:128], WORDS[128:]


def pretrained_model():
    model, tokenizer, rng = random_model("qwen3").to(DEVICE), tiny_tokenizer(), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)
    for _ in range(300):
        texts = [f"{word}={rng.choice(word)}" for word in rng.sample(TRAIN, 64)]
        ids = torch.tensor([[*row, EOS] for row in tokenizer(texts).input_ids], device=DEVICE)
        labels = ids.clone()
        labels[:, :-2] = -100
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model
