"""Images in an agent's turns, from its client to the learner, against stock Transformers."""

import asyncio
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch

from paceline.errors import PacelineError
from paceline.images import MAX_IMAGES, Image
from paceline.rewards.errors import FatalRewardError
from paceline.types import Completion, Group, Prompt
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.envs.episodes import EpisodeBackend, EpisodeServer
from rollout_svc.inference.generator import Generator
from tests.support.groups import micro_batches
from tests.support.rig import Rig
from tests.support.serving import client_of
from tests.support.steps import distance, slot, start_ranks
from tests.support.templates import with_replies
from tests.support.vision import data_url, noise, random_vl_model, save_vl_model, stock_logprobs
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.rollouts.validation import check_images

pytestmark = pytest.mark.slow

ONE, TWO, LIKE_ONE = noise(17, 50), noise(40, 30), noise(18, 50)
STEPS = [[ONE], [ONE], [ONE, TWO], [LIKE_ONE, TWO]]
"""The files that each call shows. The last changes an earlier image, and none of its tokens."""


def showing(role, file):
    image = {"type": "image_url", "image_url": {"url": data_url(file)}}
    return {"role": role, "content": [{"type": "text", "text": "see"}, image]}


@pytest.fixture(scope="module", params=["qwen3_vl", "gemma3"])
def rig(request, tmp_path_factory):
    folder = save_vl_model(tmp_path_factory.mktemp("vl"), request.param)
    rig = Rig(folder, request.param, "transformers", make=random_vl_model, images=True)
    rig.spec.tokenizer.chat_template = with_replies(rig.spec.tokenizer.chat_template)
    rig.swap(0)
    yield rig
    rig.runner.close()


async def played(rig, agent, seed=0, **spec):
    generator = Generator(rig.runner, replace(rig.spec, **spec), ())
    episode, server = EpisodeBackend(generator, SamplingParams(2, 0.7), seed, 9), EpisodeServer()

    async def ask(messages):
        reply = await client.chat.completions.create(model="m", messages=messages)
        return reply.choices[0].message

    try:
        async with server.serving([episode]), client_of(episode.url) as client:
            await agent(ask)
    finally:
        await server.close()
    return episode


async def looks(ask):
    messages = [showing("user", ONE)]
    for message in {"role": "user", "content": "?"}, showing("tool", TWO):
        messages += [await ask(messages), message]
    await ask(messages)
    await ask([showing("user", LIKE_ONE), *messages[1:]])


async def test_an_episodes_images_give_the_stock_logprobs_and_gradient(rig):
    episodes = [await played(rig, looks, seed) for seed in range(4)]
    table, rewards = {}, (1.0, 0.0) * 2
    sent = [replace(e.completion(), reward=r) for e, r in zip(episodes, rewards, strict=True)]
    messages = [completion.to_proto(table) for completion in sent]
    images = [Image.raw(*image) for image in table]
    completions = [Completion.from_proto(message, images) for message in messages]
    assert len(images) == 3
    # A random reply may hold a token that its text leaves out, and then the next turn starts anew.
    assert {len(t.images) for c in completions for t in c.turns if t.extends} == {0, 1}
    assert not any(completion.turns[-1].extends for completion in completions)

    model, expected, terms = random_vl_model(rig.spec.config.model_type), [], []
    for completion, advantage in zip(completions, (0.75**0.5, -(0.75**0.5)) * 2, strict=True):
        read = []
        for turn, tokens, files in zip(
            completion.turns, completion.tokens.reshape(-1, 2), STEPS, strict=True
        ):
            read = [*(read if turn.extends else []), *turn.context]
            expected.append(stock_logprobs(model, read, files, tokens, 0.7))
            terms.append(-advantage * expected[-1])
            read += [*tokens]
    torch.cat(terms).mean().backward()
    expected = torch.cat(expected).detach()
    assert rig.agrees((expected - torch.tensor([p for c in completions for p in c.logprobs])).abs())

    def learn():
        trainer = {"backend": "transformers", "betas": (0, 0.9)}
        learner = start_ranks(rig.spec.folder, trainer, model={"images": True, "dtype": "float32"})
        packs = micro_batches([Group(Prompt(0, 0, np.int32([1]), {}), completions)])
        results = learner.accumulate([MicroBatch.from_wire(pack.to_wire()) for pack in packs])
        learner.step(len(expected))
        return np.concatenate([result.logprobs for result in results]), slot(learner, "exp_avg")

    logprobs, gradient = await asyncio.to_thread(learn)
    assert logprobs == pytest.approx(expected.numpy(), abs=2e-4)
    stock = {n: 0 * p if p.grad is None else p.grad for n, p in model.named_parameters()}
    assert distance(gradient, stock) < (1e-3 if rig.is_exact else 0.1)


async def test_the_trainer_refuses_images_that_do_not_match_the_tokens(rig):
    prompts = (await played(rig, looks)).completion().prompts(Prompt(0, 0, np.int32([1]), {}))
    check_images(prompts, rig.spec.vision)
    with pytest.raises(PacelineError, match="do not match"):
        check_images([replace(prompts[0], images=prompts[0].images * 2)], rig.spec.vision)


async def test_an_image_token_that_the_model_wrote_does_not_end_its_episode(rig):
    marks = rig.spec.tokenizer.decode([rig.spec.vision.marker, rig.spec.vision.token])
    reply = {"role": "assistant", "content": marks}
    episode = await played(
        rig, lambda ask: ask([showing("user", ONE), reply, showing("user", TWO)])
    )
    assert len(episode.turns[0].images) == 2


async def test_too_many_images_are_a_limit_of_the_episode(rig):
    async def agent(ask):
        with pytest.raises(openai.BadRequestError, match=f"{MAX_IMAGES} images"):
            await ask([showing("user", ONE)] * (MAX_IMAGES + 1))

    assert (await played(rig, agent)).has_hit_a_limit


async def test_images_for_a_run_that_takes_none_end_it_though_the_agent_catches_the_error(rig):
    async def agent(ask):
        with pytest.raises(openai.BadRequestError):
            await ask([showing("user", ONE)])

    with pytest.raises(FatalRewardError, match="sends an image, but it is off"):
        await played(rig, agent, vision=None, why_no_images="it is off")
