"""The Rollout call: check, sample, score."""

import asyncio
import dataclasses
import json
import time
from dataclasses import dataclass, field

import grpc
import numpy as np

from paceline.config.schema import MAX_KEPT_IDS, MAX_TEMPERATURE, MAX_TOP_K, MIN_TEMPERATURE
from paceline.data import Row
from paceline.errors import PacelineError, describe
from paceline.images import Image, ImageError
from paceline.models.spec import ModelSpec
from paceline.net.server import MAX_GROUPS, Limit
from paceline.rewards.veto import VETO, with_vetoes_last
from paceline.thinking import open_thinking_tag
from paceline.types import Completion, Version
from paceline.v1 import rollout_pb2 as pb
from rollout_svc import metrics
from rollout_svc.engines.base import Request
from rollout_svc.engines.runner import EngineRunner, WrongVersionError
from rollout_svc.envs.agent import Episodes
from rollout_svc.envs.reward_pool import FatalRewardError, RewardError, RewardPool
from rollout_svc.inference.generator import Generator
from rollout_svc.inference.text import whole_texts

MAX_GROUP_SIZE = 4096
PROGRESS_SECONDS = 5.0
_TAG_TOKENS = 64  # Enough for the longest thinking tag, even at one token a byte.


@dataclass
class RolloutService:
    runner: EngineRunner
    spec: ModelSpec
    reward_pool: RewardPool
    episodes: Episodes = field(default_factory=Episodes)
    progress_seconds: float = PROGRESS_SECONDS
    groups: Limit = field(default_factory=lambda: Limit(MAX_GROUPS, "groups"))

    async def Rollout(self, message: pb.RolloutRequest, context: grpc.aio.ServicerContext) -> None:
        async with self.groups.held(context):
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
            while not (await asyncio.wait([work], timeout=self.progress_seconds))[0]:
                mark, before = self.runner.progress(request), mark
                is_scoring = all(sample.finish_reason for sample in request.samples)
                # Scoring and episodes have deadlines of their own.
                if mark != before or is_scoring or self.reward_pool.agent.name:
                    progress = pb.Progress(tokens=request.sampled)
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
        if not MIN_TEMPERATURE <= message.temperature <= MAX_TEMPERATURE:
            raise ValueError(f"the temperature must be from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}")
        kept = len(message.seeds) * message.max_new_tokens * message.top_k
        if message.top_k > MAX_TOP_K or kept > MAX_KEPT_IDS:
            raise ValueError(f"top_k may be {MAX_TOP_K} at most, and {MAX_KEPT_IDS} over a group")
        if not 0 < (top_p := message.top_p or 1) <= 1 or (top_p < 1 and not message.top_k):
            raise ValueError("top_p must be from 0 to 1, and needs top_k")
        if not isinstance(row, dict) or "prompt" not in row:
            raise ValueError("row_json must be an object with a prompt")
        images = tuple(Image.raw(image.height, image.width, image.rgb) for image in message.images)
        if images:
            if not self.spec.vision:
                raise ValueError("this model takes no images")
            self.spec.vision.check(prompt, images)
        request = Request(
            prompt=prompt.tolist(),
            seeds=list(message.seeds),
            max_new_tokens=message.max_new_tokens,
            temperature=message.temperature,
            stop_ids=frozenset(message.stop_token_ids),
            top_k=message.top_k,
            top_p=top_p,
            wants_kept=bool(message.top_k),
            images=images,
        )
        return request, row

    async def _group(self, request: Request, oldest: Version, row: Row) -> pb.Group:
        began = time.monotonic()
        if self.reward_pool.agent.name:
            self.runner.check(oldest)
            generator = Generator(self.runner, self.spec, request.stop_ids, oldest)
            completions, error = await self.episodes.play(self.reward_pool, generator, request, row)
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
        texts = await asyncio.to_thread(whole_texts, self.spec.tokenizer, ids)
        truncated = [sample.finish_reason == "length" for sample in samples]
        ending = self.spec.tokenizer.decode(
            request.prompt[-_TAG_TOKENS:], skip_special_tokens=False
        )
        thinks, error = bool(open_thinking_tag(ending)), None
        try:
            scores = await self.reward_pool.score(row, texts, ids, oldest.number, truncated, thinks)
        except RewardError as failure:
            scores, error = [(None, {})] * len(samples), failure
        parts = zip(samples, texts, scores, strict=True)
        return [Completion.of(s, text, score, s.finish_reason) for s, text, score in parts], error

    def _ranked(self, completions: list[Completion]) -> list[Completion]:
        """Returns the completions with finite rewards, and with what pass@k must know of them."""
        rewards, first = (
            with_vetoes_last([c.reward for c in completions]),
            self.reward_pool.first_reward,
        )
        return [
            dataclasses.replace(c, reward=reward, is_vetoed=c.reward == VETO, first_reward=first)
            for c, reward in zip(completions, rewards, strict=True)
        ]
