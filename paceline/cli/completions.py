"""Shows what `paceline generate` makes, as a stream of text or as JSON lines."""

import asyncio
import contextlib
import itertools
import json
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import Progress

from paceline.data import Row, Rows
from paceline.data.pictures import without_inline_images
from paceline.errors import PacelineError
from paceline.images import ImageError, of_row
from paceline.models import chat
from rollout_svc.inference import AsyncModel, Sampling
from rollout_svc.inference.generator import TooLongError, derived_seed
from rollout_svc.inference.model import EncodingError

_AHEAD = 4096  # Completions under way. Output is in order, so a long one holds back those after it.
_AHEAD_WITH_IMAGES = 256
_RESULTS = "prompt_id", "completion", "finish_reason", "tokens", "logprobs", "error"


async def stream_text(model: AsyncModel, row: Row, sampling: Sampling, raw: bool) -> None:
    async for piece in model.stream(row["prompt"], images=of_row(row), raw=raw, **vars(sampling)):
        print(piece.text, end="", flush=True)
    print()


async def write_rows(
    model: AsyncModel, rows: Rows, sampling: Sampling, raw: bool, samples: int, out: IO[str]
) -> int:
    """Returns how many completions could not be made. Their lines say why."""
    _check_tools(model, rows, raw)

    async def complete(number: int, row: Row, sample: int) -> Row:
        own = sampling
        if sampling.seed is not None:
            own = replace(sampling, seed=derived_seed(sampling.seed, number * samples + sample))
        line = _without_results(without_inline_images(row)) | {"prompt_id": number}
        images = of_row(row) if model.generator.spec.vision else ()
        options = {"images": images, "raw": raw, "tools": row.get("tools"), **vars(own)}
        try:
            output = await model.generate(row["prompt"], **options)
        except (TooLongError, ImageError, EncodingError, chat.ToolsError) as error:
            return line | {"error": str(error)}
        return line | {
            "completion": output.text,
            "finish_reason": output.finish_reason,
            "tokens": output.tokens,
            "logprobs": output.logprobs,
        }

    waiting = (complete(n, rows[n], sample) for n in range(len(rows)) for sample in range(samples))
    ahead = _AHEAD_WITH_IMAGES if model.generator.spec.vision else _AHEAD
    in_flight: deque[asyncio.Task[Row]] = deque()
    failed, console = 0, Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        for _ in bar.track(range(len(rows) * samples), description="Generating"):
            in_flight += map(asyncio.create_task, itertools.islice(waiting, ahead - len(in_flight)))
            line = await in_flight.popleft()
            failed += "error" in line
            print(json.dumps(line), file=out, flush=True)
    return failed


def _check_tools(model: AsyncModel, rows: Rows, raw: bool) -> None:
    """Raises now if the rows offer tools that the model would not be shown."""
    if "tools" not in rows[0]:  # Each row has every column.
        return
    if row := next((rows[n] for n in range(len(rows)) if rows[n]["tools"]), None):
        try:
            chat.encode(model.tokenizer, row["prompt"], False if raw else None, tools=row["tools"])
        except chat.ToolsError as error:
            raise PacelineError(f"{rows.name} has a tools column, but {error}") from None
        except Exception:  # It is this row's own fault, which its line will give.
            return


def _without_results(row: Row) -> Row:
    """Returns a row with `input_` before each column's name that would pass for a result."""
    renamed = dict(row)
    for name in filter(row.__contains__, _RESULTS):
        free = f"input_{name}"
        while free in renamed:
            free = f"input_{free}"
        renamed[free] = renamed.pop(name)
    return renamed


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[IO[str]]:
    """Opens a new file, or else yields stdout."""
    try:
        if path and path.is_file() and path.stat().st_size:
            raise PacelineError(f"{path} is there already")
        with path.open("w") if path else contextlib.nullcontext(sys.stdout) as file:
            yield file
    except OSError as error:
        raise PacelineError(f"cannot write {path or 'the output'}: {error.strerror}") from None
