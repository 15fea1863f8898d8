"""The reward for dots.yaml."""


def counted(completions, answer, **columns):
    """1 if the reply is the number of dots, with or without a full stop."""
    return [
        float(text.strip().removesuffix(".") == count)
        for text, count in zip(completions, answer, strict=True)
    ]
