"""Serves the Rollout call, which checks a prompt, samples its group and scores it."""

import asyncio
import dataclasses
import json
import time

import grpc
import numpy as np

from paceline.config import Config
from paceline.data import Row
from paceline.errors import PacelineError, describe
from paceline.images import Image, ImageError
from paceline.models.spec import ModelSpec
from paceline.net.server import MAX_GROUPS, Limit
from paceline.rewards.veto import VETO, with_vetoes_last
from paceline.types import Completion, Version
from paceline.v1 import rollout_pb2 as pb
from rollout_svc import metrics
from rollout_svc.engines.base import Request
from rollout_svc.engines.runner import EngineRunner, WrongVersionError
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.envs.agent import Episodes
from rollout_svc.envs.reward_pool import FatalRewardError, RewardError, RewardPool
from rollout_svc.inference.generator import Generator
from rollout_svc.inference.text import decode_completions, ends_in_thinking

MAX_GROUP_SIZE = 4096
_PROGRESS_SECONDS = 5.0


class RolloutService:
    """Answers each prompt with a scored group, and reports progress meanwhile."""

    def __init__(
        self, runner: EngineRunner, spec: ModelSpec, config: Config, reward_pool: RewardPool
    ) -> None:
        self.runner, self.spec = runner, spec
        self._episodes, self._limit = Episodes(), Limit(MAX_GROUPS, "groups")
        self.follow(config, reward_pool)

    def follow(self, config: Config, reward_pool: RewardPool) -> None:
        """Takes the settings and the reward of the run that the replica is about to join."""
        self.reward_pool = reward_pool
        self._progress_seconds = min(_PROGRESS_SECONDS, config.rollout.stall_timeout / 4)

    async def close(self) -> None:
        self.reward_pool.close()
        await self._episodes.close()

    async def Rollout(self, message: pb.RolloutRequest, context: grpc.aio.ServicerContext) -> None:
        async with self._limit.held(context):
            with metrics.GROUPS_RUNNING.track_inprogress():
                await self._answer(message, context)

    async def _answer(self, message: pb.RolloutRequest, context: grpc.aio.ServicerContext) -> None:
        try:
            request, row = self._parse(message)
        except (ValueError, RecursionError, ImageError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        oldest = Version(message.incarnation, message.min_version)
        work = asyncio.create_task(self._group(request, oldest, row))
        try:
            mark = 0
            while not (await asyncio.wait([work], timeout=self._progress_seconds))[0]:
                mark, before = self.runner.progress(request), mark
                # Scoring and episodes have deadlines of their own.
                if mark != before or request.is_finished or self.reward_pool.agent.name:
                    progress = pb.Progress(tokens=request.num_tokens)
                    await context.write(pb.RolloutResponse(progress=progress))
            await context.write(pb.RolloutResponse(group=work.result()))
        except WrongVersionError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except Exception as error:
            await context.abort(grpc.StatusCode.INTERNAL, describe(error)[:2000])
        finally:
            work.cancel()

    async def Sleep(
        self, _: pb.SleepRequest, context: grpc.aio.ServicerContext
    ) -> pb.SleepResponse:
        try:
            await asyncio.to_thread(self.runner.sleep)
        except PacelineError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.SleepResponse()

    def _parse(self, message: pb.RolloutRequest) -> tuple[Request, Row]:
        prompt, row = np.frombuffer(message.prompt_tokens, np.int32), json.loads(message.row_json)
        room = self.spec.max_length - len(prompt)
        if not len(prompt) or prompt.min() < 0 or prompt.max() >= self.spec.vocab_size:
            raise ValueError("the prompt must hold token ids of this model, and at least one")
        if not 0 < message.max_new_tokens <= room:
            raise ValueError(f"max_new_tokens must be from 1 to {room}, the room after the prompt")
        if not 0 < len(message.seeds) <= MAX_GROUP_SIZE:
            raise ValueError(f"there must be from 1 to {MAX_GROUP_SIZE} seeds")
        params = SamplingParams.for_rollout(message)
        if not isinstance(row, dict) or "prompt" not in row:
            raise ValueError("row_json must be an object with a prompt")
        images = tuple(Image.raw(image.height, image.width, image.rgb) for image in message.images)
        if images:
            if not self.spec.vision:
                raise ValueError("this model takes no images")
            self.spec.vision.check(prompt, images)
        seeds, stop_ids = list(message.seeds), frozenset(message.stop_token_ids)
        return Request(prompt.tolist(), seeds, params, stop_ids, bool(params.top_k), images), row

    async def _group(self, request: Request, oldest: Version, row: Row) -> pb.Group:
        began = time.monotonic()
        if self.reward_pool.agent.name:
            self.runner.check(oldest)
            generator = Generator(self.runner, self.spec, request.stop_ids, oldest)
            completions, error = await self._episodes.run(self.reward_pool, generator, request, row)
        else:
            completions, error = await self._sample_and_score(request, oldest, row)
        metrics.GROUP_SECONDS.observe(time.monotonic() - began)
        metrics.TOKENS.inc(sum(len(completion.tokens) for completion in completions))
        metrics.REWARD_ERRORS.inc(bool(error))
        return pb.Group(
            completions=[completion.to_proto() for completion in self._ranked(completions)],
            reward_error=str(error or ""),
            reward_error_is_fatal=isinstance(error, FatalRewardError),
            decoding=self.runner.stats.take(),
        )

    async def _sample_and_score(
        self, request: Request, oldest: Version, row: Row
    ) -> tuple[list[Completion], RewardError | None]:
        samples = await asyncio.wrap_future(self.runner.submit(request, oldest))
        ids = [sample.tokens for sample in samples]
        texts = await asyncio.to_thread(decode_completions, self.spec.tokenizer, ids)
        truncated = [sample.finish_reason == "length" for sample in samples]
        thinks, error = ends_in_thinking(self.spec.tokenizer, request.prompt), None
        try:
            scores = await self.reward_pool.score(row, texts, ids, oldest.number, truncated, thinks)
        except RewardError as failure:
            scores, error = [(None, {})] * len(samples), failure
        parts = zip(samples, texts, scores, strict=True)
        return [Completion.of(s, text, score, s.finish_reason) for s, text, score in parts], error

    def _ranked(self, completions: list[Completion]) -> list[Completion]:
        """Returns the completions with finite rewards, and with what pass@k must know of them."""
        rewards = with_vetoes_last([c.reward for c in completions])
        first = self.reward_pool.first_reward
        return [
            dataclasses.replace(c, reward=reward, is_vetoed=c.reward == VETO, first_reward=first)
            for c, reward in zip(completions, rewards, strict=True)
        ]
