"""Generates chains of modular arithmetic, with worked solutions."""

import itertools
import operator
import random
import string
from dataclasses import dataclass

NAMES = string.ascii_lowercase
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
SHORTCUT_SHARE = 0.6
"""This share of the pre-training solutions leaves out its last lines, and states the answer."""


@dataclass(frozen=True)
class Problem:
    """Holds a prompt, the lines of its worked solution, and its answer."""

    prompt: str
    lines: tuple[str, ...]
    answer: str

    def solution(self, shown: int | None = None) -> str:
        """Returns the first `shown` lines, or all of them, and then the right answer."""
        return " ".join([*self.lines[:shown], "answer", self.answer])

    def demonstration(self, rng: random.Random) -> str:
        """Returns a solution to pre-train on, which may take a shortcut.

        A model that imitates a shortcut has to guess the answer. So pre-training alone cannot
        solve most problems, and GRPO has something to teach.
        """
        is_cut_short = rng.random() < SHORTCUT_SHARE
        return self.solution(rng.randrange(len(self.lines) - 1) if is_cut_short else None)

    def row(self) -> dict[str, str]:
        return {"prompt": self.prompt, "answer": self.answer}


@dataclass(frozen=True)
class Task:
    """Describes the problems. The modulus is a prime, so that a slip always changes the answer."""

    modulus: int
    operands: range
    lines: range

    def words(self) -> list[str]:
        """Returns every word that a prompt or a solution can hold."""
        numbers = map(str, range(self.modulus))
        return [*numbers, *NAMES, *OPERATIONS, "=", ";", "find", "?", "answer"]

    def draw(self, rng: random.Random) -> Problem:
        value, count = rng.randrange(self.modulus), rng.choice(self.lines)
        givens, lines = [f"{NAMES[0]} = {value} ;"], []
        for source, name in itertools.pairwise(NAMES[: count + 1]):
            sign, operand = rng.choice(list(OPERATIONS)), rng.choice(self.operands)
            before, value = value, OPERATIONS[sign](value, operand) % self.modulus
            definition = f"{name} = {source} {sign} {operand}"
            givens.append(f"{definition} ;")
            lines.append(f"{definition} = {before} {sign} {operand} = {value} ;")
        return Problem(" ".join([*givens, "find", NAMES[count], "?"]), tuple(lines), str(value))

    def sample(self, count: int, seed: str, avoid: frozenset[str] = frozenset()) -> list[Problem]:
        """Returns `count` problems, none of whose prompts is in `avoid`."""
        rng, problems = random.Random(seed), list[Problem]()
        while len(problems) < count:
            if (problem := self.draw(rng)).prompt not in avoid:
                problems.append(problem)
        return problems
