"""The parts behind the operator's calls, under faults that a whole run cannot time."""

import asyncio
import functools
import os

import pytest

from paceline.config.schema import DataConfig
from paceline.data import Rows
from paceline.errors import CallError, PacelineError
from tests.support.models import configure
from trainer_svc.rollouts.prompts import Prompts
from trainer_svc.rollouts.submissions import Submissions
from trainer_svc.step_lock import StepLock


async def test_an_operator_who_waits_for_a_step_that_fails_is_never_let_in():
    step_lock = StepLock()

    async def operate():
        async with step_lock.between_steps():
            pytest.fail("half a step could have been checkpointed")

    with pytest.raises(ZeroDivisionError):
        async with step_lock.updating():
            waiting = asyncio.create_task(operate())
            await asyncio.sleep(0)
            raise ZeroDivisionError
    with pytest.raises(CallError, match="the run is ending"):
        await waiting


def test_neither_a_torn_line_nor_a_failed_write_leaves_a_prompt_behind(
    models, tmp_path, monkeypatch
):
    def full(_):
        raise OSError(28, "No space left on device")

    rows, settings = Rows("", [{"prompt": "1", "level": 3}]), DataConfig(train="unused")
    prompts, path = Prompts(rows, configure(models())[1], settings), tmp_path / "submitted.jsonl"
    path.write_text('{"prompt": "2"}\n{"prompt": "to')
    reopen = functools.partial(Submissions, path, {"default": prompts}, {"default": ()})
    submissions = reopen()
    assert submissions.add([{"prompt": "3"}]) == [("default", 2)]
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PacelineError, match="No space left"):
        submissions.add([{"prompt": "4"}])
    for kept in submissions, reopen():
        assert kept.counts == {"default": 2}
        assert [kept.get("default", row).row for row in (1, 2)] == [
            {"prompt": text, "level": None} for text in "23"
        ]
