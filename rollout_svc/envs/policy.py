"""Gives an environment the replica's engine, for one group."""

import asyncio
from contextlib import AbstractAsyncContextManager

from paceline.envs.base import Policy
from paceline.types import Completion
from rollout_svc.engines.base import Request
from rollout_svc.envs.episodes import EpisodeBackend, EpisodeServer
from rollout_svc.envs.stops import StopFinder
from rollout_svc.inference.generator import Generator
from rollout_svc.inference.text import decode_completions, ends_in_thinking


class EnginePolicy(Policy):
    """Samples one request, with weights no older than the generator accepts."""

    def __init__(self, generator: Generator, request: Request, server: EpisodeServer) -> None:
        assert generator.oldest
        self._generator, self._request, self._server = generator, request, server
        self.min_version, self.is_sampling = generator.oldest.number, False

    def begins_in_thinking(self) -> bool:
        return ends_in_thinking(self._generator.spec.tokenizer, self._request.prompt)

    async def sample(self) -> list[Completion]:
        generator, request = self._generator, self._request
        self.is_sampling = True
        stops = tuple(request.params.stop)
        find_stop = StopFinder(generator.spec.tokenizer, stops) if stops else None
        result = generator.runner.submit(request, generator.oldest, find_stop=find_stop)
        samples = await asyncio.wrap_future(result)
        self.is_sampling = False
        ids = [sample.tokens for sample in samples]
        texts = await asyncio.to_thread(decode_completions, generator.spec.tokenizer, ids)
        decoded = zip(samples, texts, strict=True)
        return [Completion.of(s, text, (None, {}), s.finish_reason) for s, text in decoded]

    def episodes(self, max_turns: int) -> AbstractAsyncContextManager[list[EpisodeBackend]]:
        generator, request = self._generator, self._request
        generator.runner.check(generator.oldest)
        episodes = [EpisodeBackend(generator, request.params, s, max_turns) for s in request.seeds]
        return self._server.serving(episodes)
