"""Serves the Rollout call, which checks a prompt, samples its group and scores it."""

import asyncio
import dataclasses
import json
import logging
import time

import grpc
import numpy as np

from paceline.config import Config
from paceline.config.environments import DEFAULT_ENVIRONMENT
from paceline.errors import PacelineError, describe
from paceline.images import Image
from paceline.models.spec import ModelSpec
from paceline.net.server import MAX_GROUPS, Limit
from paceline.rewards.errors import FatalRewardError
from paceline.rewards.veto import VETO, with_vetoes_last
from paceline.types import Completion, ImageTable, Prompt, Version
from paceline.v1 import rollout_pb2 as pb
from rollout_svc import metrics
from rollout_svc.engines.base import Request
from rollout_svc.engines.runner import EngineRunner, WrongVersionError
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.envs.episodes import EpisodeServer
from rollout_svc.envs.policy import EnginePolicy
from rollout_svc.envs.reward_pool import RewardPool
from rollout_svc.envs.teachers import Teachers
from rollout_svc.inference.generator import Generator
from rollout_svc.openai.parsing.detect import describe_tool_calls

log = logging.getLogger(__name__)

MAX_GROUP_SIZE = 4096
_PROGRESS_SECONDS = 5.0

RewardPools = dict[str, RewardPool]
"""Each environment has a pool, under its name."""


class RolloutService:
    """Answers each prompt with a scored group, and reports progress meanwhile."""

    def __init__(
        self,
        runner: EngineRunner,
        spec: ModelSpec,
        config: Config,
        reward_pools: RewardPools,
        teachers: Teachers | None = None,
    ) -> None:
        self.runner, self.spec, self._teachers = runner, spec, teachers
        self._episodes, self._limit = EpisodeServer(), Limit(MAX_GROUPS, "groups")
        self.follow(config, reward_pools)

    def follow(self, config: Config, reward_pools: RewardPools) -> None:
        """Takes the settings and the rewards of the run that the replica is about to join."""
        self.reward_pools, self._views = reward_pools, config.by_environment()
        if any(pool.environment.max_turns for pool in reward_pools.values()):
            log.info("%s", describe_tool_calls(self.spec.tokenizer))
        self._progress_seconds = min(_PROGRESS_SECONDS, config.rollout.stall_timeout / 4)

    def close_pools(self) -> None:
        for pool in self.reward_pools.values():
            pool.close()

    async def close(self) -> None:
        self.close_pools()
        await self._episodes.close()

    async def Rollout(self, message: pb.RolloutRequest, context: grpc.aio.ServicerContext) -> None:
        async with self._limit.held(context):
            with metrics.GROUPS_RUNNING.track_inprogress():
                await self._answer(message, context)

    async def _answer(self, message: pb.RolloutRequest, context: grpc.aio.ServicerContext) -> None:
        try:
            request, prompt = self._parse(message)
        except (ValueError, RecursionError, PacelineError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        oldest = Version(message.incarnation, message.min_version)
        generator = Generator(self.runner, self.spec, request.stop_ids, oldest)
        policy = EnginePolicy(generator, request, self._episodes)
        table: ImageTable = {}
        work = asyncio.create_task(self._group(prompt, request.params, policy, table))
        try:
            mark = 0
            while not (await asyncio.wait([work], timeout=self._progress_seconds))[0]:
                mark, before = self.runner.progress(request), mark
                # Scoring and episodes have deadlines of their own.
                if mark != before or not policy.is_sampling:
                    progress = pb.Progress(tokens=request.num_tokens)
                    await context.write(pb.RolloutResponse(progress=progress))
            for height, width, rgb in table:
                image = pb.Image(height=height, width=width, rgb=rgb)
                await context.write(pb.RolloutResponse(image=image))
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
            if self._teachers:
                await asyncio.to_thread(self._teachers.sleep)
        except PacelineError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.SleepResponse()

    def _parse(self, message: pb.RolloutRequest) -> tuple[Request, Prompt]:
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
        if (environment := message.environment or DEFAULT_ENVIRONMENT) not in self.reward_pools:
            raise ValueError(f"this run has no environment {environment!r:.80}")
        images = tuple(Image.raw(image.height, image.width, image.rgb) for image in message.images)
        if images:
            if not self.spec.vision:
                raise ValueError("this model takes no images")
            self.spec.vision.check(prompt, images)
        seeds, stop_ids = list(message.seeds), frozenset(message.stop_token_ids)
        request = Request(prompt.tolist(), seeds, params, stop_ids, bool(params.top_k), images)
        return request, Prompt(0, 0, prompt, row, environment=environment)

    async def _group(
        self, prompt: Prompt, params: SamplingParams, policy: EnginePolicy, table: ImageTable
    ) -> pb.Group:
        began, pool = time.monotonic(), self.reward_pools[prompt.environment]
        try:
            completions, error = await pool.environment.run_group(prompt.row, policy, pool.call)
            completions = await self._taught(prompt, params, completions)
        except FatalRewardError as refusal:
            completions, error = [], refusal
        metrics.GROUP_SECONDS.observe(time.monotonic() - began)
        metrics.TOKENS.inc(sum(len(completion.tokens) for completion in completions))
        metrics.REWARD_ERRORS.inc(bool(error))
        rewards = with_vetoes_last([completion.reward for completion in completions])
        return pb.Group(
            completions=[
                dataclasses.replace(c, reward=reward, is_vetoed=c.reward == VETO).to_proto(table)
                for c, reward in zip(completions, rewards, strict=True)
            ],
            reward_error=str(error or ""),
            reward_error_is_fatal=isinstance(error, FatalRewardError),
            decoding=self.runner.stats.take(),
        )

    async def _taught(
        self, prompt: Prompt, params: SamplingParams, completions: list[Completion]
    ) -> list[Completion]:
        """Adds the teacher's logprobs, unless an evaluation samples as the teacher cannot."""
        is_served = self._views[prompt.environment].teacher.url
        is_plain = params.temperature == 1 and not params.top_k
        if not self._teachers or not params.temperature or (is_served and not is_plain):
            return completions
        return await self._teachers.taught(prompt, completions, params.temperature)
