"""Generates the rows of a source such as `reasoning-gym:chain_sum(max_terms=3)@test`."""

import ast
import contextlib
import hashlib
import io
import itertools
import json
import os
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from paceline.config.rewards import GYM_PREFIX
from paceline.errors import PacelineError, describe
from paceline.extras import require_extra

SIZES = {"train": 2000, "test": 200}
_HELD_OUT_ONE_IN = 8
_DRAWS = 500  # Some tasks build a whole data set at once, so several small ones are drawn.
_SOURCE = re.compile(r"(\w+)(\(.*\))?(?:@(train|test))?", re.S)


def read_gym(source: str, split: str) -> Iterator[dict[str, Any]]:
    """Yields the rows from a process of their own, where they come out the same in every run.

    Some tasks iterate over sets of strings, whose order only a fixed PYTHONHASHSEED repeats.
    """
    require_extra("reasoning-gym", source)
    code = f"import sys, {__name__} as gym; gym._print_rows(*sys.argv[1:])"
    command = [sys.executable, "-P", "-W", "ignore", "-c", code, source, split]
    env = os.environ | {"PYTHONHASHSEED": "0"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
        try:
            for row in map(json.loads, process.stdout or ()):
                if isinstance(row, str):
                    raise PacelineError(f"{source}: {row}")
                yield row
            if status := process.wait():
                raise PacelineError(f"{source}: its process ended with status {status}")
        finally:
            process.kill()


def _print_rows(source: str, split: str) -> None:
    """Prints each row as a line of JSON, and any error as a string."""
    output, sys.stdout = sys.stdout, io.StringIO()  # Some tasks print their progress.
    random.seed(0)
    try:
        for row in generate(source, split):
            print(json.dumps(row, default=str), file=output, flush=True)
    except Exception as error:
        print(json.dumps(describe(error)), file=output)
    output.flush()


def generate(source: str, split: str) -> Iterator[dict[str, Any]]:
    """Yields distinct questions of one split. `split` is for a source that names none."""
    task, settings, named_split = _parsed(source)
    split = named_split or split
    size, seed = settings.pop("size", SIZES[split]), settings.pop("seed", 0)
    if type(size) is not int or type(seed) is not int or size < 1 or seed < 0:
        raise PacelineError("size must be a whole number from 1, and seed one from 0")
    for entry in itertools.islice(_entries(task, settings, seed, split), size):
        yield {
            "prompt": entry["question"],
            "answer": entry["answer"],
            "data_source": task,
            "reasoning_gym": {"task": task, "settings": repr(settings), "entry": entry},
        }


def _parsed(source: str) -> tuple[str, dict[str, Any], str | None]:
    if parts := _SOURCE.fullmatch(source.removeprefix(GYM_PREFIX)):
        with contextlib.suppress(SyntaxError, ValueError, TypeError):
            call = ast.parse(f"task{parts[2] or '()'}", mode="eval").body
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
                settings = {str(k.arg): ast.literal_eval(k.value) for k in call.keywords}
                return parts[1], settings, parts[3]
    raise PacelineError(
        f"expected {GYM_PREFIX}task(name=value, ...), with @train or @test if wanted. "
        "Inside YAML's brackets, put quotes around it"
    )


def _entries(task: str, settings: dict[str, Any], seed: int, split: str) -> Iterator[Any]:
    """Yields the split's entries, and ends when a whole data set holds no new one."""
    from reasoning_gym.factory import DATASETS, create_dataset

    if task not in (known := DATASETS.keys() - {"composite"}):  # A list of sources is a mix.
        raise PacelineError(f"there is no such task: use one of {', '.join(sorted(known))}")
    seen: set[bytes] = set()
    for first in itertools.count(seed, _DRAWS):
        dataset, before = create_dataset(task, seed=first, size=_DRAWS, **settings), len(seen)
        for entry in _generated(dataset):
            # The question alone decides its split. Two seeds would not keep splits apart, as
            # item n of seed 1 is item n + 1 of seed 0, and a small task repeats itself.
            digest = hashlib.sha256(entry["question"].encode()).digest()
            is_held_out = digest[0] % _HELD_OUT_ONE_IN == 0
            if is_held_out == (split == "test") and digest not in seen:
                seen.add(digest)
                yield entry
        if len(seen) == before:
            return


def _generated(dataset: Any) -> Iterator[Any]:
    """Yields a data set's entries, but for those that its random search gives up on."""
    failures = 0
    for index in range(_DRAWS):
        try:
            entry = dataset[index]
        except Exception:
            if (failures := failures + 1) > _DRAWS // 10:
                raise
        else:
            yield entry
