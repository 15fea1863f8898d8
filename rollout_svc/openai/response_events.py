"""Formats outputs as a reply of /v1/responses: as events, or as the response that they build."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from rollout_svc.inference.generator import Output
from rollout_svc.openai.parsing.calls import Call
from rollout_svc.openai.parsing.reply import ReplyParser
from rollout_svc.openai.replies import Json
from rollout_svc.openai.requests import ChatRequest, Common
from rollout_svc.openai.steering import Job

_TEXT_ITEMS: dict[str, tuple[str, Json, Json]] = {
    "reasoning": ("rs", {"summary": []}, {"type": "reasoning_text"}),
    "message": ("msg", {"role": "assistant"}, {"type": "output_text", "annotations": []}),
}
"""Each kind of item that holds text, with its id's prefix, its own fields and those of its part."""


class ResponseReply:
    """Builds one request's response. It has the methods of `Reply`."""

    def __init__(self, request: Common, model: str, _tokenizer: Any, jobs: list[Job]) -> None:
        assert isinstance(request, ChatRequest)
        named = request.forced_tool
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": [{"type": "function"} | tool["function"] for tool in request.tools],
            "tool_choice": {"type": "function", "name": named} if named else request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        self._parser, self._prompt_tokens = ReplyParser(jobs[0].rules), len(jobs[0].prompt)
        self._items, self._texts = list[Json](), list[str]()  # The texts are of an open item.
        self._output, self._numbers = Output(), itertools.count()

    def whole(self, outputs: dict[int, Output]) -> Json:
        *_, last = self._events(outputs[0])
        return last["response"]

    def first_events(self) -> list[str]:
        response = self._head | {"status": "in_progress", "output": []}
        kinds = "response.created", "response.in_progress"
        return [self._sent({"type": kind, "response": response}) for kind in kinds]

    def events(self, _index: int, piece: Output) -> list[str]:
        return list(map(self._sent, self._events(piece)))

    def last_events(self, error: Json | None) -> list[str]:
        if not error:
            return []
        cause = {"code": "server_error", "message": error["error"]["message"]}
        response = self._head | {"status": "failed", "output": self._items, "error": cause}
        return [self._sent({"type": "response.failed", "response": response})]

    def _sent(self, event: Json) -> str:
        data = json.dumps(event | {"sequence_number": next(self._numbers)})
        return f"event: {event['type']}\ndata: {data}\n\n"

    def _events(self, piece: Output) -> Iterator[Json]:
        self._output.extend(piece)
        reasoning, content, calls = self._parser.add(piece.text, bool(piece.finish_reason))
        if reasoning:
            yield from self._write("reasoning", reasoning)
        if content or (piece.finish_reason and not calls):  # A reply needs a message or a call.
            yield from self._write("message", content)
        if piece.finish_reason:
            is_cut = piece.finish_reason == "length" and not calls
            status = "incomplete" if is_cut else "completed"
            yield from self._close(status)
            for call in calls:
                yield from self._call(call)
            yield {"type": f"response.{status}", "response": self._response(status)}

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        prefix, fields, part = _TEXT_ITEMS[kind]
        if not (self._texts and self._items[-1]["type"] == kind):
            yield from self._close("completed")
            yield self._begin(prefix, {"type": kind, "content": []} | fields)
            yield self._event("content_part.added", content_index=0, part=part | {"text": ""})
        self._texts.append(text)
        yield self._event(f"{part['type']}.delta", content_index=0, delta=text, logprobs=[])

    def _close(self, status: str) -> Iterator[Json]:
        if self._texts:
            text, self._texts = "".join(self._texts), []
            part = _TEXT_ITEMS[self._items[-1]["type"]][2] | {"text": text}
            yield self._event(f"{part['type']}.done", content_index=0, text=text, logprobs=[])
            yield self._event("content_part.done", content_index=0, part=part)
            yield self._end(status=status, content=[part])

    def _call(self, call: Call) -> Iterator[Json]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        fields = {"type": "function_call", "call_id": call["id"], "name": name, "arguments": ""}
        yield self._begin("fc", fields)
        yield self._event("function_call_arguments.delta", delta=arguments)
        yield self._event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._end(status="completed", arguments=arguments)

    def _begin(self, prefix: str, fields: Json) -> Json:
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"} | fields)
        return self._event("output_item.added", item=self._items[-1])

    def _end(self, **fields: Any) -> Json:
        self._items[-1] = self._items[-1] | fields
        return self._event("output_item.done", item=self._items[-1])

    def _event(self, kind: str, **fields: Any) -> Json:
        place = {"output_index": len(self._items) - 1, "item_id": self._items[-1]["id"]}
        return {"type": f"response.{kind}"} | place | fields

    def _response(self, status: str) -> Json:
        read, sampled = self._prompt_tokens + len(self._output.forced), len(self._output.tokens)
        usage = {
            "input_tokens": read,
            "output_tokens": sampled,
            "total_tokens": read + sampled,
            # Clients require these, and they are not counted.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        fields = {"status": status, "incomplete_details": details, "output": self._items}
        return self._head | fields | {"usage": usage, "version": self._output.versions[-1]}
