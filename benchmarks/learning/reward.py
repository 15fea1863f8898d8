"""Scores completions. It imports nothing, so that a reward process starts at once."""


def right_answer(completions: list[str], answer: list[str], **columns: object) -> list[float]:
    """Gives 1 to a completion that states one answer, the right one, and ends there."""
    stated = (completion.partition("answer")[2].split() for completion in completions)
    return [float(words == [right]) for words, right in zip(stated, answer, strict=True)]
