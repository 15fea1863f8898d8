"""Formats outputs as the OpenAI API's replies."""

import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from rollout_svc.inference.generator import Output
from rollout_svc.openai.requests import ChatRequest, Common
from rollout_svc.openai.tools import ToolParser

Json = dict[str, Any]


class Reply:
    """Builds one request's reply. An unstreamed reply is a single piece for each choice."""

    def __init__(
        self,
        request: Common,
        model: str,
        tokenizer: Any,
        prompt_tokens: int,
        is_thinking: bool = False,
    ) -> None:
        """`is_thinking` says that the prompt has opened the model's thinking."""
        self._request, self._tokenizer, self._prompt_tokens = request, tokenizer, prompt_tokens
        self._is_chat = isinstance(request, ChatRequest)
        self._has_tools = isinstance(request, ChatRequest) and bool(request.offered_tools)
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._parsers: dict[int, ToolParser] = defaultdict(lambda: ToolParser(is_thinking))
        self._offsets: Counter[int] = Counter()
        self._begun: set[int] = set()
        self._tokens, self._version = 0, 0

    def message(self, pieces: dict[int, Output], *, with_usage: bool) -> Json:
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
        self._version = max(self._version, piece.versions[-1])
        choice: Json = {"index": index, "finish_reason": piece.finish_reason, "logprobs": None}
        if self._request.num_top_logprobs is not None:
            choice["logprobs"] = (
                self._chat_logprobs(piece) if self._is_chat else self._logprobs(index, piece)
            )
        if not self._is_chat:
            return choice | {"text": piece.text}
        message: Json = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        message["content"] = self._parsers[index].add(piece.text) if self._has_tools else piece.text
        if self._has_tools and piece.finish_reason:
            rest, calls = self._parsers[index].finish()
            message["content"] += rest
            if calls:
                message["content"] = message["content"] or None
                message["tool_calls"] = [
                    call | {"index": n} if self._request.stream else call
                    for n, call in enumerate(calls)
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
