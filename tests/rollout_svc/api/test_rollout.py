"""The Rollout call, from the trainer's sampler to a real engine and a real reward process."""

import json

import grpc
import numpy as np
import pytest
import torch

from paceline.config.rewards import RewardConfig
from paceline.envs.registry import environment_of
from paceline.models.hf import named_weights
from paceline.net.channels import connect
from paceline.net.server import Server
from paceline.thinking import THINKING_TAGS
from paceline.types import Prompt, Version
from paceline.v1 import rollout_pb2 as pb
from paceline.v1 import rollout_pb2_grpc
from rollout_svc.api.rollout import RolloutService
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.embedded import sampler
from rollout_svc.engines.runner import EngineRunner
from rollout_svc.envs.reward_pool import RewardPool
from tests.support.groups import micro_batches
from tests.support.models import DEVICE, VOCABULARY, configure, random_model
from trainer_svc.fleet.fleet import Fleet, ReplicaHandle
from trainer_svc.metrics.timeline import Timeline
from trainer_svc.rollouts.client import RolloutClient

ROW = {"prompt": "1+1", "answer": 2}


class Served:
    async def start(self, folder, **sections):
        config, self.spec = configure(folder, sampling={"max_new_tokens": 2})
        config = config.model_copy(update={"reward": (RewardConfig(name="math"),)} | sections)
        runner = EngineRunner(EngineConfig(config.rollout, self.spec, DEVICE))
        runner.started.result()  # While an engine builds, no model's weights are initialised.
        runner.swap(named_weights(random_model("qwen3")), Version("run", 0))
        pool = RewardPool(config, environment_of(config).load().sha256)
        self.service = RolloutService(runner, self.spec, config, {"default": pool})
        self.server = Server("127.0.0.1:0")
        self.server.add("RolloutService", self.service)
        await self.server.start()
        self.stub, fleet = (
            rollout_pb2_grpc.RolloutServiceStub(connect(self.server.address)),
            Fleet(),
        )
        fleet.add(ReplicaHandle("only", self.server.address, self.stub, None, capacity=1))
        fleet.committed(fleet.replicas["only"], 0, "")
        self.sampler = RolloutClient(config, self.spec, fleet, "run", Timeline(), lambda: 0)

    async def call(self, **changes):
        fields = {
            "prompt_tokens": np.int32([1, 20]).tobytes(),
            "seeds": [1, 2],
            "max_new_tokens": 2,
            "temperature": 1.0,
            "row_json": json.dumps(ROW),
            "incarnation": "run",
        }
        call = self.stub.Rollout(pb.RolloutRequest(**fields | changes), timeout=120)
        return [response async for response in call][-1].group


@pytest.fixture
async def served(models):
    served = Served()
    await served.start(models())
    yield served
    served.service.close_pools()
    await served.server.stop()


async def test_the_trainer_sees_the_ids_that_were_drawn_not_their_text_tokenised(
    served, monkeypatch
):
    a, b = VOCABULARY.index("a"), VOCABULARY.index("b")
    script = iter([a, b])

    def sample_inverse_cdf(_, __, rng):
        return torch.full([len(rng)], next(script)), -torch.ones(len(rng))

    monkeypatch.setattr(sampler, "sample_inverse_cdf", sample_inverse_cdf)
    group = await served.sampler.sample(Prompt(0, 0, np.int32([1]), ROW), 0)
    assert served.spec.tokenizer.encode("ab", add_special_tokens=False) == [VOCABULARY.index("ab")]
    assert group.completions[0].text == "ab"
    assert micro_batches([group])[0].targets().tolist() == [a, b] * 8


async def test_a_group_comes_with_the_engines_work_since_the_group_before(served):
    for seeds, length in ([1, 2, 3], 5), ([4], 2):
        work = (await served.call(seeds=seeds, max_new_tokens=length)).decoding
        assert (work.steps, work.tokens) == (length, length * len(seeds)) and work.microseconds


async def test_a_5_mib_request_and_a_5_mib_reply_pass(served, monkeypatch):
    text = "x" * (5 << 20)
    monkeypatch.setattr(
        "rollout_svc.envs.policy.decode_completions", lambda *_: [text + "\n#### 2"]
    )
    group = await served.call(seeds=[1], row_json=json.dumps(ROW | {"notes": text}))
    assert group.ByteSize() > 5 << 20 and group.completions[0].reward == 1


async def test_a_request_that_could_never_run_is_refused_and_the_next_is_served(served):
    for changes in [
        {"prompt_tokens": b""},
        {"prompt_tokens": b"odd"},
        {"prompt_tokens": np.int32([64]).tobytes()},
        {"seeds": []},
        {"max_new_tokens": 511},
        {"temperature": float("nan")},
        {"row_json": "["},
        {"top_k": 5000},
        {"top_p": 0.5},
    ]:
        with pytest.raises(grpc.aio.AioRpcError) as error:
            await served.call(**changes)
        assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT, changes
    with pytest.raises(grpc.aio.AioRpcError) as error:
        await served.call(min_version=1)
    assert error.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert len((await served.call()).completions) == 2


REWARDS = """
def vetoes(completions):
    return [0.5, float("-inf"), 2.5]

def flags(truncated, begins_in_thinking, **columns):
    return [cut + 10 * thinks for cut, thinks in zip(truncated, begins_in_thinking)]

def for_chats(completions):
    return [len(completion[0]["content"]) for completion in completions]
"""


@pytest.fixture
async def scored_by(models, tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    served = Served()

    async def start(name):
        await served.start(models(), reward=(RewardConfig(name=f"{tmp_path}/r.py:{name}"),))
        return served

    yield start
    served.service.close_pools()
    await served.server.stop()


async def test_a_veto_reaches_the_trainer_as_the_groups_lowest_reward(scored_by):
    group = await (await scored_by("vetoes")).call(seeds=[1, 2, 3])
    found = [(c.reward, c.is_vetoed, c.first_reward) for c in group.completions]
    assert found == [(0.5, False, "vetoes"), (-1.5, True, "vetoes"), (2.5, False, "vetoes")]


async def test_a_reward_is_told_of_truncation_and_of_thinking_that_the_prompt_opened(
    scored_by, monkeypatch
):
    served = await scored_by("flags")
    assert 1 in served.spec.tokenizer.all_special_ids
    monkeypatch.setitem(THINKING_TAGS, VOCABULARY[1], "</think>")
    thinking = await served.call(prompt_tokens=np.int32([20, 1]).tobytes(), seeds=[1])
    stopped = await served.call(seeds=[1], stop_token_ids=range(served.spec.vocab_size))
    assert (thinking.completions[0].reward, stopped.completions[0].reward) == (11, 0)


async def test_a_group_says_that_the_wrong_shape_is_fatal(scored_by):
    group = await (await scored_by("for_chats")).call()
    assert group.reward_error_is_fatal and "scoring.completions=chat" in group.reward_error
