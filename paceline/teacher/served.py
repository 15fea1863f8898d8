"""Asks a server for a teacher's logprobs, through OpenAI's Completions API with `echo`."""

import asyncio
import contextlib
import os
import time
from typing import Any

import httpx
import numpy as np

from paceline.config.teacher import TeacherConfig
from paceline.errors import PacelineError, describe
from paceline.teacher.base import Targets
from paceline.types import Floats

API_KEY = "PACELINE_TEACHER_API_KEY"
_CALL_SECONDS = 600
_CHECK_SECONDS = 60
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.5, 15.0
_CALLS_AT_ONCE = 64
_PROBED_TOKENS = 128


class ServedTeacher:
    """Sends token ids, so that no text is tokenised again, and retries while the server is down."""

    def __init__(self, settings: TeacherConfig, tokenizer: Any, patience: float) -> None:
        self._url, self._patience = str(settings.url).rstrip("/"), patience
        self._key = os.environ.get(API_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise PacelineError(f"{API_KEY} has a character that no header can hold")
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        with httpx.Client(headers=headers, timeout=_CHECK_SECONDS) as client:
            try:
                self._name = settings.name or self._only_model(client)
                self._check_tokenizer(client, tokenizer)
            except httpx.HTTPError as error:
                raise PacelineError(f"teacher.url: {self._failure(error)}") from None
        self._client = httpx.AsyncClient(headers=headers, timeout=_CALL_SECONDS)
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def logprobs(self, sequences: list[Targets], temperature: float) -> list[Floats]:
        """A server reports a prompt's logprobs at temperature 1, whatever is asked."""
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._logprobs_of(one)) for one in sequences]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def sleep(self) -> None:
        pass

    async def _logprobs_of(self, targets: Targets) -> Floats:
        request, delay, deadline = self._request(targets.tokens.tolist()), _FIRST_DELAY_SECONDS, 0.0
        while True:
            try:
                async with self._calls:
                    reply = await self._client.post(f"{self._url}/completions", json=request)
                values = self._echoed(reply, "token_logprobs", len(targets.tokens))
                return _floats([values[position] for position in targets.positions])
            except httpx.HTTPError as error:
                deadline = deadline or time.monotonic() + self._patience
                if not _may_pass(error) or time.monotonic() >= deadline:
                    raise PacelineError(self._failure(error)) from None
            await asyncio.sleep(delay)
            delay = min(2 * delay, _MAX_DELAY_SECONDS)

    def _request(self, tokens: list[int]) -> dict[str, Any]:
        return {"model": self._name, "prompt": tokens, "echo": True, "logprobs": 1, "max_tokens": 1}

    def _echoed(self, reply: httpx.Response, field: str, count: int) -> list[Any]:
        """Returns a field's value for each token of the prompt."""
        reply.raise_for_status()
        with contextlib.suppress(ValueError, LookupError, TypeError):
            values = reply.json()["choices"][0]["logprobs"][field]
            if count <= len(values) <= count + 1:  # One more token is sampled.
                return list(values[:count])
        raise PacelineError(f"the teacher at {self._url} does not echo a prompt's logprobs")

    def _only_model(self, client: httpx.Client) -> str:
        reply = client.get(f"{self._url}/models").raise_for_status()
        with contextlib.suppress(ValueError, LookupError, TypeError):
            (model,) = reply.json()["data"]
            return str(model["id"])
        raise PacelineError(f"teacher.url: {self._url} lists no single model: set teacher.name")

    def _check_tokenizer(self, client: httpx.Client, tokenizer: Any) -> None:
        """Compares how both spell the special tokens, and plain ones from all the vocabulary."""
        step = max(1, len(tokenizer) // _PROBED_TOKENS)
        candidates = sorted({*range(0, len(tokenizer), step), *tokenizer.all_special_ids})
        ours = {id_: tokenizer.decode([id_]).strip() for id_ in candidates}
        ours = {i: text for i, text in ours.items() if text.isascii() and text.isprintable()}
        reply = client.post(f"{self._url}/completions", json=self._request(list(ours)))
        echoed = self._echoed(reply, "tokens", len(ours))
        for (id_, text), theirs in zip(ours.items(), echoed, strict=True):
            # A server may leave a special token blank, or spell a word's leading space.
            if (theirs := str(theirs).strip().lstrip("▁Ġ")) and theirs != text:
                raise PacelineError(
                    f"teacher.url: the tokenizer at {self._url} differs from the model's: "
                    f"token {id_} is {theirs[:40]!r} there, and {text!r} here"
                )

    def _failure(self, error: httpx.HTTPError) -> str:
        if isinstance(error, httpx.HTTPStatusError):
            reply = error.response
            hint = f". Its key goes in {API_KEY}" if reply.status_code in (401, 403) else ""
            text = reply.text.replace(self._key, "[key]") if self._key else reply.text
            return f"the teacher at {self._url} answered {reply.status_code}: {text:.300}{hint}"
        return f"the teacher at {self._url} did not answer: {describe(error)}"


def _may_pass(error: httpx.HTTPError) -> bool:
    if not isinstance(error, httpx.HTTPStatusError):
        return True
    return error.response.is_server_error or error.response.status_code in (408, 429)


def _floats(values: list[Any]) -> Floats:
    if not all(isinstance(value, int | float) for value in values):
        raise PacelineError("the teacher gave a token no logprob")
    return np.array(values, np.float32)
