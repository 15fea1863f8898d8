"""A reward is a function of lists: the completions, and any columns of the data."""

from paceline.rewards import math_reward

END_OF_TURN = 2  # SmolLM2's <|im_end|>


def right_and_brief(completions, completion_ids, answer, **columns):
    """1 if the reply ends by itself and its last number is the sum."""
    right = math_reward(completions, answer)
    return [
        score * (ids[-1] == END_OF_TURN) for score, ids in zip(right, completion_ids, strict=True)
    ]
