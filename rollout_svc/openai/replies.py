"""Formats outputs as the OpenAI API's replies."""

import json
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from rollout_svc.inference.generator import Output
from rollout_svc.openai.parsing.reply import ReplyParser
from rollout_svc.openai.requests import ChatRequest, Common
from rollout_svc.openai.steering import Job

Json = dict[str, Any]


class Reply:
    """Builds one request's reply. An unstreamed reply is a single piece for each choice."""

    def __init__(self, request: Common, model: str, tokenizer: Any, jobs: list[Job]) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._prompt_tokens = sum(len(job.prompt) for job in jobs)
        self._is_chat = isinstance(request, ChatRequest)
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(jobs[0].rules))
        self._offsets: Counter[int] = Counter()
        self._tokens, self._version = 0, 0

    def whole(self, outputs: dict[int, Output]) -> Json:
        return self._message(outputs, with_usage=True)

    def first_events(self) -> list[str]:
        return []

    def events(self, index: int, piece: Output) -> list[str]:
        return [_event(self._message({index: piece}, with_usage=False))]

    def last_events(self, error: Json | None) -> list[str]:
        has_more = error or self._request.stream_options.include_usage
        last = [_event(error or self._message({}, with_usage=True))] if has_more else []
        return [*last, "data: [DONE]\n\n"]

    def _message(self, pieces: dict[int, Output], *, with_usage: bool) -> Json:
        """Returns the JSON for `pieces`, which are keyed by the index of their choice."""
        choices = [self._choice(index, piece) for index, piece in sorted(pieces.items())]
        version = {"version": self._version, "system_fingerprint": f"version-{self._version}"}
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._prompt_tokens + self._tokens,
        }
        message = self._head | version | {"choices": choices}
        return message | {"usage": usage} if with_usage else message

    def _choice(self, index: int, piece: Output) -> Json:
        self._tokens += len(piece.tokens)
        self._prompt_tokens += len(piece.forced)
        self._version = max([self._version, *piece.versions[-1:]])
        choice: Json = {"index": index, "finish_reason": piece.finish_reason, "logprobs": None}
        if self._request.num_top_logprobs is not None:
            choice["logprobs"] = (
                self._chat_logprobs(piece) if self._is_chat else self._logprobs(index, piece)
            )
        if not self._is_chat:
            return choice | {"text": piece.text}
        message: Json = {} if index in self._parsers else {"role": "assistant"}
        parts = self._parsers[index].add(piece.text, bool(piece.finish_reason))
        message["content"] = parts.content
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["content"] = parts.content or None
            message["tool_calls"] = [
                call | {"index": n} if self._request.stream else call
                for n, call in enumerate(parts.calls)
            ]
            choice["finish_reason"] = "tool_calls"
        return choice | {"delta" if self._request.stream else "message": message}

    def _entries(self, piece: Output) -> Iterator[tuple[str, float, list[tuple[str, float]]]]:
        """Yields each token's text and logprob, with the top logprobs that are finite."""
        decode, tops = self._tokenizer.decode, piece.top_logprobs or [[]] * len(piece.tokens)
        for token, logprob, top in zip(piece.tokens, piece.logprobs, tops, strict=True):
            yield decode([token]), logprob, [(decode([i]), p) for i, p in top if math.isfinite(p)]

    def _chat_logprobs(self, piece: Output) -> Json:
        def entry(text: str, logprob: float) -> Json:
            data = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": logprob, "bytes": data}

        content = [
            entry(text, logprob) | {"top_logprobs": [entry(*candidate) for candidate in top]}
            for text, logprob, top in self._entries(piece)
        ]
        return {"content": content}

    def _logprobs(self, index: int, piece: Output) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for text, logprob, top in self._entries(piece):
            row = text, logprob, dict(top), self._offsets[index]
            self._offsets[index] += len(text)
            for column, value in zip(table.values(), row, strict=True):
                column.append(value)
        return table


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
