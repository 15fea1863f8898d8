"""The trainer's side of the Rollout call, against servers that misbehave on purpose."""

import asyncio
import dataclasses
import json
import time

import numpy as np
import pytest

from paceline.data import Rows
from paceline.errors import PacelineError
from paceline.lag_scheduler import LagScheduler
from paceline.net.channels import connect
from paceline.net.server import Server
from paceline.v1 import rollout_pb2 as pb
from paceline.v1 import rollout_pb2_grpc
from tests.support.groups import completion
from tests.support.models import configure
from trainer_svc.fleet.fleet import Fleet, ReplicaHandle
from trainer_svc.metrics.timeline import Timeline
from trainer_svc.rollouts.buffer import ADMITTED_AT_ONCE, RolloutBuffer
from trainer_svc.rollouts.client import RolloutClient
from trainer_svc.rollouts.ledger import Ledger
from trainer_svc.rollouts.mix import Mix
from trainer_svc.rollouts.prompts import Prompts

STALL = 300


def answer(request, reward_error="", **changes):
    one = dataclasses.replace(completion([5, 6]), **changes).to_proto()
    return pb.RolloutResponse(
        group=pb.Group(completions=[one] * len(request.seeds), reward_error=reward_error)
    )


async def healthy(request):
    yield answer(request)


class Bench:
    def __init__(self, folder):
        settings = {
            "rollout": {"stall_timeout": STALL, "max_retries": 2},
            "model": {"max_length": 32},
        }
        config, spec = configure(folder, sampling={"max_new_tokens": 8}, **settings)
        self.fleet, self.servers, self.requests = Fleet(), [], []
        self.skipped = 0  # The event loop's clock is this many seconds ahead.
        self.prompts = Prompts(Rows("", ({"prompt": str(n)} for n in range(6))), spec, config.data)
        self.client, self.ledger = (
            RolloutClient(config, spec, self.fleet, "run", Timeline(), lambda: 0),
            Ledger(6, 0, False),
        )

    async def silent_on_row_1(self, request):
        if '"1"' in request.row_json:
            while sum(replica.load for replica in self.fleet.replicas.values()) > 1:
                await asyncio.sleep(0.005)
            self.skipped += STALL
            await asyncio.sleep(60)
        yield answer(request)

    async def add(self, name, behave):
        class Servicer(rollout_pb2_grpc.RolloutServiceServicer):
            async def Rollout(_, request, context):
                self.requests.append((name, request))
                async for response in behave(request):
                    yield response

        self.servers.append(server := Server("127.0.0.1:0"))
        server.add("RolloutService", Servicer())
        await server.start()
        stub = rollout_pb2_grpc.RolloutServiceStub(connect(server.address))
        self.fleet.add(ReplicaHandle(name, server.address, stub, None, capacity=8))
        self.fleet.committed(self.fleet.replicas[name], 0, "")

    def buffer(self, scheduler, refills=0):
        mix = Mix({"default": self.ledger}, {"default": 1})
        return RolloutBuffer(scheduler, mix, {"default": self.prompts}, self.client, refills)

    async def step(self, batch=3, refills=0):
        scheduler = LagScheduler(batch=batch, max_lag=0, lead=0, steps=1)
        rollouts = self.buffer(scheduler, refills)
        rollouts.admit()
        try:
            return sorted([group.prompt.id async for group in rollouts.next_batch()])
        finally:
            rollouts.close()


@pytest.fixture
async def bench(models, monkeypatch):
    bench, loop = Bench(models()), asyncio.get_running_loop()
    monkeypatch.setattr(loop, "time", lambda: time.monotonic() + bench.skipped)
    yield bench
    await asyncio.gather(*(server.stop() for server in bench.servers))


async def test_a_request_that_never_answers_is_retried_elsewhere(bench, caplog):
    await bench.add("fine", healthy)
    await bench.add("stuck", bench.silent_on_row_1)
    assert await bench.step() == [0, 1, 2]
    assert [name for name, request in bench.requests if '"1"' in request.row_json] == [
        "stuck",
        "fine",
    ]
    assert "prompt 1 failed on stuck: no progress within 300 s" in caplog.text


async def test_retries_are_bounded_and_the_step_ends_with_another_prompt(bench, caplog):
    await bench.add("stuck", bench.silent_on_row_1)
    assert await bench.step() == [0, 2, 3]
    assert sum('"1"' in request.row_json for _, request in bench.requests) == 3
    assert bench.ledger.outcomes == {"failed": 1}
    assert "Giving up: prompt 1" in caplog.text


async def test_a_long_rollout_that_makes_progress_is_never_timed_out(bench):
    async def long(request):
        for tokens in range(15):
            await asyncio.sleep(0.02)
            bench.skipped += STALL / 30  # The three calls together take 1.5 times STALL.
            yield pb.RolloutResponse(progress=pb.Progress(tokens=tokens))
        yield answer(request)

    await bench.add("slow", long)
    assert await bench.step() == [0, 1, 2]
    assert len(bench.requests) == 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokens": np.array([5, 64], np.int32)}, "outside the vocabulary"),
        ({"tokens": np.array([5], np.int32)}, "lengths are wrong"),
        ({"logprobs": np.array([0, np.nan], np.float32)}, "not finite"),
        ({"reward": np.inf}, "not finite"),
        ({"versions": np.array([-1, 0], np.int32)}, "older than version 0"),
        ({"versions": np.array([0, 1], np.int32)}, "pass the newest, 0"),
        ({"logprobs": np.array([0, 0.5], np.float32)}, "is positive"),
        ({"teacher_logprobs": np.float32([-1])}, "the teacher's logprobs"),
        ({"teacher_logprobs": np.float32([-1, -np.inf])}, "the teacher's logprobs"),
        ({"messages_json": "[1]"}, "not a JSON list of objects"),
    ],
)
async def test_nonsense_never_reaches_the_loss_and_ends_the_run_if_it_is_all_there_is(
    bench, changes, cause
):
    async def nonsense(request):
        yield answer(request, **changes)

    await bench.add("broken", nonsense)
    with pytest.raises(PacelineError, match=f"too many prompts failed.*{cause}"):
        await bench.step()


async def test_seeds_differ_by_epoch_row_and_sample_and_repeat_for_the_same(bench):
    await bench.add("fine", healthy)
    for epoch, row in (0, 0), (0, 1), (1, 0), (0, 0):
        await bench.client.sample(bench.prompts.get(epoch, row), 0)
    *distinct, repeated = [list(request.seeds) for _, request in bench.requests]
    assert len({seed for seeds in distinct for seed in seeds}) == 24
    assert repeated == distinct[0]


async def test_a_completion_gets_only_the_room_that_is_left_and_skips_are_counted(bench):
    async def one_token(request):
        yield answer(request, **vars(completion([5])))

    await bench.add("fine", one_token)
    rows = Rows("", ({"prompt": "1" * (length - 2)} for length in (32, 40, 31, 3, 3, 3)))
    bench.prompts = dataclasses.replace(bench.prompts, rows=rows)
    assert await bench.step(batch=1) == [2]
    assert (bench.requests[0][1].max_new_tokens, bench.ledger.outcomes) == (1, {"skipped": 2})


async def test_dynamic_sampling_replaces_flat_groups_until_its_refills_are_spent(bench, caplog):
    async def flat_on_even_rows(request):
        response = answer(request)
        response.group.completions[0].reward += int(json.loads(request.row_json)["prompt"]) % 2
        yield response

    await bench.add("only", flat_on_even_rows)
    assert await bench.step(refills=9) == [1, 3, 5]
    assert bench.ledger.outcomes == {"filtered": 3} and not caplog.text
    assert len(await bench.step(refills=1)) == 3
    assert bench.ledger.outcomes == {"filtered": 4} and "Too few groups" in caplog.text


async def test_a_large_batch_is_admitted_over_several_passes_of_the_event_loop(bench):
    count = 3 * ADMITTED_AT_ONCE
    scheduler = LagScheduler(batch=count, max_lag=0, lead=0, steps=1)
    rollouts = bench.buffer(scheduler)
    rollouts.admit()
    rollouts.admit()
    assert scheduler.slots_left == count - ADMITTED_AT_ONCE
    await bench.add("fine", healthy)
    assert len([group async for group in rollouts.next_batch()]) == count


async def test_a_bad_row_in_a_later_pass_still_ends_the_run(bench):
    count = ADMITTED_AT_ONCE + 1
    rows = Rows(
        "rows",
        [*[{"prompt": "1"}] * ADMITTED_AT_ONCE, {"prompt": [{"role": "user", "content": ""}]}],
    )
    bench.prompts = dataclasses.replace(bench.prompts, rows=rows)
    bench.prompts.spec.tokenizer.chat_template = (
        "{{ raise_exception('no') if not messages[0].content }}1"
    )
    bench.ledger = Ledger(count, 0, False)
    with pytest.raises(PacelineError, match=f"rows: prompt {ADMITTED_AT_ONCE}"):
        await bench.step(count)


async def test_a_prompt_whose_replica_is_evicted_before_the_call_goes_elsewhere(bench):
    channel = connect("127.0.0.1:1")
    gone = ReplicaHandle("gone", "", rollout_pb2_grpc.RolloutServiceStub(channel), None, capacity=8)
    bench.fleet.add(gone)
    bench.fleet.committed(gone, 0, "")
    await bench.add("healthy", healthy)
    await channel.close()
    assert await bench.step() == [0, 1, 2]
