"""Serves the Rollout call, which checks a prompt, samples its group and scores it."""

import asyncio
import dataclasses
import json
import logging
import time

import grpc
import numpy as np

from paceline.config import Config
from paceline.data import Row
from paceline.errors import PacelineError, describe
from paceline.images import Image, ImageError
from paceline.models.spec import ModelSpec
from paceline.net.server import MAX_GROUPS, Limit
from paceline.rewards.errors import FatalRewardError
from paceline.rewards.veto import VETO, with_vetoes_last
from paceline.types import ImageTable, Version
from paceline.v1 import rollout_pb2 as pb
from rollout_svc import metrics
from rollout_svc.engines.base import Request
from rollout_svc.engines.runner import EngineRunner, WrongVersionError
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.envs.episodes import EpisodeServer
from rollout_svc.envs.policy import EnginePolicy
from rollout_svc.envs.reward_pool import RewardPool
from rollout_svc.inference.generator import Generator
from rollout_svc.openai.parsing.detect import describe_tool_calls

log = logging.getLogger(__name__)

MAX_GROUP_SIZE = 4096
_PROGRESS_SECONDS = 5.0


class RolloutService:
    """Answers each prompt with a scored group, and reports progress meanwhile."""

    def __init__(
        self, runner: EngineRunner, spec: ModelSpec, config: Config, reward_pool: RewardPool
    ) -> None:
        self.runner, self.spec = runner, spec
        self._episodes, self._limit = EpisodeServer(), Limit(MAX_GROUPS, "groups")
        self.follow(config, reward_pool)

    def follow(self, config: Config, reward_pool: RewardPool) -> None:
        """Takes the settings and the reward of the run that the replica is about to join."""
        self.reward_pool = reward_pool
        if reward_pool.environment.max_turns:
            log.info("%s", describe_tool_calls(self.spec.tokenizer))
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
        generator = Generator(self.runner, self.spec, request.stop_ids, oldest)
        policy = EnginePolicy(generator, request, self._episodes)
        table: ImageTable = {}
        work = asyncio.create_task(self._group(row, policy, table))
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

    async def _group(self, row: Row, policy: EnginePolicy, table: ImageTable) -> pb.Group:
        began, pool = time.monotonic(), self.reward_pool
        try:
            completions, error = await pool.environment.run_group(row, policy, pool.call)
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
