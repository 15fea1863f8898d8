"""Runs agents' episodes, each with a private OpenAI base URL that records its exact tokens."""

import contextlib
import dataclasses
import secrets
from collections.abc import AsyncGenerator

import numpy as np

from paceline.data import Row
from paceline.images import Image
from paceline.models.chat import ToolsError
from paceline.net import http
from paceline.rewards.agent import EpisodeResult
from paceline.types import Completion, Turn
from rollout_svc.engines.base import Request
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.envs.reward_pool import FatalRewardError, RewardError, RewardPool
from rollout_svc.inference.generator import Generator, Output, TooLongError, derived_seed
from rollout_svc.openai.app import App
from rollout_svc.openai.backend import Backend
from rollout_svc.openai.requests import ApiError, ChatRequest, Common
from rollout_svc.openai.sources import Allowed

_NO_QUEUE_LIMIT = 1 << 30  # The trainer already limits the groups that it sends.


class Episode(Backend):
    """Serves one episode's calls with the run's sampling settings, and records each as a turn."""

    def __init__(self, generator: Generator, run: SamplingParams, seed: int, max_turns: int):
        super().__init__(generator, "policy")
        self._run, self._seed, self._max_turns = run, seed, max_turns
        self._calls, self._sequence = 0, list[int]()
        self.turns: list[Turn] = []
        self.output = Output()
        self.has_hit_a_limit = False
        self.refusal = ""
        """This says why the model could not be offered the agent's tools."""

    def load_images(self, request: ChatRequest, allowed: Allowed) -> tuple[Image, ...]:
        raise ApiError(400, "an agent's episode cannot hold images", param="messages")

    def prepare(
        self, request: Common, images: tuple[Image, ...] = ()
    ) -> tuple[list[list[int]], SamplingParams]:
        if self._calls == self._max_turns:
            self.has_hit_a_limit = True
            raise ApiError(400, f"an episode has {self._max_turns} turns at most", "turn_limit")
        try:
            prompts, params = super().prepare(request)
        except TooLongError:
            self.has_hit_a_limit = True
            raise
        except ToolsError as error:
            self.refusal = f"the agent offers tools, but {error}"
            raise
        if request.n * len(prompts) > 1:
            raise ApiError(400, "an agent gets one completion a call", param="n")
        self._calls += 1
        room = self.generator.spec.max_length - len(prompts[0])
        max_tokens = min(room, self._run.max_tokens or room, request.token_limit or room)
        seed = derived_seed(self._seed, self._calls)
        return prompts, dataclasses.replace(params, max_tokens=max_tokens, seed=seed)

    def sampling_params(self, request: Common) -> SamplingParams:
        """Returns the run's settings, as the trainer's logprobs must be of that distribution."""
        fixed = {name: getattr(self._run, name) for name in ("temperature", "top_p", "top_k")}
        for name, value in fixed.items():
            if name in request.model_fields_set and getattr(request, name) != value:
                raise ApiError(400, f"leave {name} out: the run samples with {value:g}", param=name)
        return dataclasses.replace(request.sampling_params(), max_tokens=None, **fixed)

    def encode(self, text: str, is_raw: bool) -> list[int]:
        """Tokenises a prompt. If it extends the last turn, it keeps that turn's exact tokens."""
        ids, sequence = super().encode(text, is_raw), self._sequence
        if ids[: len(sequence)] == sequence:
            return ids
        before = self._decode(sequence)
        for whole in text, self._decode(ids):  # Some tokenizers add a BOS, or spaces.
            if whole.startswith(before):
                rest = self.tokenizer.encode(whole[len(before) :], add_special_tokens=False)
                if self._decode(sequence + rest) == whole:
                    return sequence + rest
        return ids

    async def stream(
        self, prompt: list[int], params: SamplingParams, index: int, images: tuple[Image, ...] = ()
    ) -> AsyncGenerator[Output, None]:
        output = Output()
        try:
            async with contextlib.aclosing(self.generator.stream(prompt, params)) as pieces:
                async for piece in pieces:
                    output.extend(piece)
                    yield piece
        finally:
            if output.tokens:  # The agent may have acted on a reply that it then cut off.
                self._record(prompt, output)

    def completion(self, reward: float | None, was_cut: bool) -> Completion:
        output, reason = self.output, "length" if was_cut else self.output.finish_reason or "stop"
        return Completion.of(output, output.text, (reward, {}), reason, self.turns)

    def _record(self, prompt: list[int], output: Output) -> None:
        known = len(self._sequence) if prompt[: len(self._sequence)] == self._sequence else 0
        self.turns.append(Turn(np.array(prompt[known:], np.int32), len(output.tokens), known > 0))
        self._sequence = prompt + output.tokens
        if self.output.tokens:
            self.output.text += "\n"
        self.output.extend(output)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class Episodes:
    """Serves all of a replica's episodes on loopback. The first episode starts the server."""

    def __init__(self) -> None:
        self._open: dict[str, Episode] = {}
        self._url, self._stack = "", contextlib.AsyncExitStack()

    async def close(self) -> None:
        await self._stack.aclose()

    async def run(
        self, reward_pool: RewardPool, generator: Generator, request: Request, row: Row
    ) -> tuple[list[Completion], RewardError | None]:
        """Runs an episode a seed. Returns those that called the model, and the first error."""
        agent = reward_pool.agent
        if not self._url:
            listener, self._url = http.listen("127.0.0.1", 0)
            app = App(self._find, None, _NO_QUEUE_LIMIT)
            await self._stack.enter_async_context(http.serving(app, listener, grace=1))
        episodes = {
            f"/{secrets.token_hex(16)}": Episode(generator, request.params, seed, agent.max_turns)
            for seed in request.seeds
        }
        self._open |= episodes
        urls = [f"{self._url}{prefix}/v1" for prefix in episodes]
        try:
            results = await reward_pool.run_episodes(row, urls)
        except RewardError as error:
            results = [EpisodeResult(error=str(error))] * len(episodes)
        finally:
            for prefix in episodes:
                del self._open[prefix]
        # An agent may catch the refusal and return 0, but its tools can never work.
        if refusal := next((e.refusal for e in episodes.values() if e.refusal), ""):
            return [], FatalRewardError(refusal)
        completions, errors = [], []
        for episode, result in zip(episodes.values(), results, strict=True):
            was_cut = result.is_late or bool(result.error and episode.has_hit_a_limit)
            if result.error and not (was_cut and episode.turns):
                errors.append(result.error)
            if episode.turns:
                reward = agent.limit_reward if was_cut else result.reward
                completions.append(episode.completion(reward, was_cut))
        return completions, RewardError(errors[0]) if errors else None

    def _find(self, prefix: str) -> Backend:
        if prefix not in self._open:
            raise ApiError(404, "this episode is over")
        return self._open[prefix]
