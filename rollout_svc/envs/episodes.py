"""Serves episodes, each with a private OpenAI base URL that records its exact tokens."""

import contextlib
import itertools
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace

import numpy as np

from paceline.images import Image, ImageError
from paceline.models.chat import ToolsError
from paceline.net import http
from paceline.rewards.errors import FatalRewardError
from paceline.types import MAX_EPISODE_PIXELS, Completion, Turn
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.envs.transcript import Message, Transcript
from rollout_svc.inference.generator import Generator, Output, TooLongError, derived_seed
from rollout_svc.openai.app import App
from rollout_svc.openai.backend import Backend
from rollout_svc.openai.requests import ApiError, ChatRequest, Common
from rollout_svc.openai.sources import Allowed
from rollout_svc.openai.steering import Job

_NO_QUEUE_LIMIT = 1 << 30  # The trainer already limits the groups that it sends.


class EpisodeBackend(Backend):
    """Serves one episode's calls with the run's sampling settings, and records each as a turn."""

    def __init__(self, generator: Generator, run: SamplingParams, seed: int, max_turns: int):
        super().__init__(generator, "policy")
        self._run, self._seed, self._max_turns = run, seed, max_turns
        self._calls, self._last, self._reply = 0, Job([], run), list[int]()
        self._images: dict[tuple[int, int, bytes], Image] = {}
        self._transcript = Transcript()
        self._replies: dict[int | None, Message] = {}
        """Each call's reply in the transcript is found by the call's seed."""
        self.turns: list[Turn] = []
        self.output = Output()
        self.url, self.has_hit_a_limit = "", False
        self.refusal = ""
        """This says why the model could not be shown the agent's tools or images."""

    def load_images(self, request: ChatRequest, allowed: Allowed) -> tuple[Image, ...]:
        """Returns one object for each distinct image, however often the agent sends it."""
        try:
            loaded = super().load_images(request, allowed)
            keyed = [((image.height, image.width, image.rgb), image) for image in loaded]
            if sum(h * w for h, w, _ in self._images | dict(keyed)) > MAX_EPISODE_PIXELS:
                raise TooLongError(f"an episode's images may have {MAX_EPISODE_PIXELS:,} pixels")
        except TooLongError:
            self.has_hit_a_limit = True
            raise
        except ImageError as error:
            if not self.generator.spec.vision:
                self.refusal = f"the agent sends an image, but {error}"
            raise
        return tuple(self._images.setdefault(key, image) for key, image in keyed)

    def prepare(self, request: Common, images: tuple[Image, ...] = ()) -> list[Job]:
        if self._calls == self._max_turns:
            self.has_hit_a_limit = True
            raise ApiError(400, f"an episode has {self._max_turns} turns at most", "turn_limit")
        try:
            job, *others = super().prepare(request, images)
        except TooLongError:
            self.has_hit_a_limit = True
            raise
        except ToolsError as error:
            self.refusal = f"the agent offers tools, but {error}"
            raise
        if others or request.n > 1:
            raise ApiError(400, "an agent gets one completion a call", param="n")
        self._calls += 1
        room = self.generator.spec.max_length - len(job.prompt)
        max_tokens = min(room, self._run.max_tokens or room, request.token_limit or room)
        seed = derived_seed(self._seed, self._calls)
        if isinstance(request, ChatRequest):
            messages = [message.for_template() for message in request.messages]
        else:
            messages = [{"role": "user", "content": self._decode(job.prompt)}]
        self._replies[seed] = self._transcript.add_call(messages)
        return [replace(job, params=replace(job.params, max_tokens=max_tokens, seed=seed))]

    def sampling_params(self, request: Common) -> SamplingParams:
        """Returns the run's settings, as the trainer's logprobs must be of that distribution."""
        fixed = {name: getattr(self._run, name) for name in ("temperature", "top_p", "top_k")}
        for name, value in fixed.items():
            if name in request.model_fields_set and getattr(request, name) != value:
                raise ApiError(400, f"leave {name} out: the run samples with {value:g}", param=name)
        return replace(request.sampling_params(), max_tokens=None, **fixed)

    def encode(self, text: str, is_raw: bool) -> list[int]:
        """Tokenises a prompt. If it extends the last turn, it keeps that turn's exact tokens."""
        ids, sequence = super().encode(text, is_raw), self._last.unexpanded + self._reply
        if ids[: len(sequence)] == sequence:
            return ids
        before = self._decode(sequence)
        wholes = [text, self._decode(ids)]  # Some tokenizers add a BOS, or spaces.
        if not is_raw and self._last.text and text.startswith(self._last.text):
            # A template writes a reply from its parsed parts, with spacing of its own.
            after = _after(text[len(self._last.text) :], self._decode(self._reply))
            wholes += [] if after is None else [before + after]
        for whole in wholes:
            if whole.startswith(before):
                rest = self.tokenizer.encode(whole[len(before) :], add_special_tokens=False)
                if self._decode(sequence + rest) == whole:
                    return sequence + rest
        return ids

    async def stream(self, job: Job, index: int) -> AsyncGenerator[Output, None]:
        output, given = Output(), list[int]()  # The model reads `given` after the prompt.
        try:
            async with contextlib.aclosing(super().stream(job, index)) as pieces:
                async for piece in pieces:
                    if piece.forced:
                        self._record(job, given, output)
                        output, given = Output(), given + output.tokens + piece.forced
                    output.extend(piece)
                    self._replies[job.params.seed]["content"] += piece.text
                    yield piece
        finally:  # The agent may have acted on a reply that it then cut off.
            self._record(job, given, output)

    def completion(self) -> Completion | None:
        if not self.turns:
            return None
        reason = self.output.finish_reason or "stop"
        completion = Completion.of(self.output, self.output.text, (None, {}), reason, self.turns)
        return replace(completion, messages_json=self._transcript.to_json())

    def _record(self, job: Job, given: list[int], output: Output) -> None:
        if not output.tokens:
            return
        prompt, sequence = job.prompt + given, self._last.prompt + self._reply
        seen = self._last.images
        extends = prompt[: len(sequence)] == sequence != [] and job.images[: len(seen)] == seen
        context = np.array(prompt[len(sequence) :] if extends else prompt, np.int32)
        images = job.images[len(seen) :] if extends else job.images
        self.turns.append(Turn(context, len(output.tokens), extends, images))
        if self.output.tokens and job is not self._last:
            self.output.text += "\n"
        self._last, self._reply = job, given + output.tokens
        self.output.extend(output)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _after(text: str, start: str) -> str | None:
    """Returns what follows `start` in `text`, or None if they differ in more than white space."""
    wanted = "".join(start.split())
    if not "".join(text.split()).startswith(wanted):
        return None
    ends = (character.end() for character in re.finditer(r"\S", text))
    end = next(itertools.islice(ends, len(wanted) - 1, None)) if wanted else 0
    return text[end:].removeprefix(start[len(start.rstrip()) :])


class EpisodeServer:
    """Serves all of a replica's episodes on loopback. The first episode starts the server."""

    def __init__(self) -> None:
        self._open: dict[str, EpisodeBackend] = {}
        self._url, self._stack = "", contextlib.AsyncExitStack()

    async def close(self) -> None:
        await self._stack.aclose()

    @contextlib.asynccontextmanager
    async def serving(self, episodes: list[EpisodeBackend]) -> AsyncIterator[list[EpisodeBackend]]:
        """Gives each episode a URL, which answers until the block ends."""
        if not self._url:
            listener, self._url = http.listen("127.0.0.1", 0)
            app = App(self._find, None, _NO_QUEUE_LIMIT)
            await self._stack.enter_async_context(http.serving(app, listener, grace=1))
        prefixes = [f"/{secrets.token_hex(16)}" for _ in episodes]
        for prefix, episode in zip(prefixes, episodes, strict=True):
            self._open[prefix], episode.url = episode, f"{self._url}{prefix}/v1"
        try:
            yield episodes
        finally:
            for prefix in prefixes:
                del self._open[prefix]
        # An agent may catch the refusal and return 0, but its call can never work.
        if refusal := next((e.refusal for e in episodes if e.refusal), ""):
            raise FatalRewardError(refusal)

    def _find(self, prefix: str) -> Backend:
        if prefix not in self._open:
            raise ApiError(404, "this episode is over")
        return self._open[prefix]
