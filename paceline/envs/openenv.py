"""The `openenv` agent, which lets the model play an environment that an OpenEnv server runs."""

import asyncio
import contextlib
import json
import random
import zlib
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import httpx

from paceline.config.base import Name, Section, checked
from paceline.data import Row
from paceline.data.chats import Message
from paceline.extras import require_extra
from paceline.net.address import BASE_URL, NO_BASE_URL
from paceline.net.http_client import http_client
from paceline.rewards.answers import tagged
from paceline.rewards.errors import RewardError
from paceline.rewards.shapes import as_chat

_LIMITS = "turn_limit", "context_length_exceeded"


class OpenEnv(Section):
    """Plays one episode in a session of its own, and returns what the environment paid."""

    url: Annotated[str, checked(BASE_URL.fullmatch, NO_BASE_URL)]
    action: Name | None = None
    observation: Name | None = None
    reward: Literal["sum", "last"] = "sum"
    _client: Any

    def model_post_init(self, _: Any) -> None:
        require_extra("openenv", "agent.name=openenv")
        from openenv import GenericEnvClient  # This takes seconds, so no episode waits for it.

        self._client = GenericEnvClient

    async def __call__(self, row: Row, base_url: str) -> dict[str, float]:
        async with http_client(base_url) as policy, self._session(row) as (env, first):
            schema = await self._action_schema()
            tools = await _tools(env) if "tool_name" in schema["properties"] else None
            field = self.action or _only_field(schema)
            hint = "" if tools or field else f"Reply in JSON of this schema: {json.dumps(schema)}"
            messages = _opening(row, self._shown(first.observation), hint)
            steps = [first]
            while not steps[-1].done and (reply := await _reply(policy, messages, tools)):
                messages.append(reply)
                if not tools:
                    shown = await self._step(env, _action(reply, field), steps)
                    messages.append({"role": "user", "content": shown})
                elif not reply.get("tool_calls"):
                    break
                for call in reply.get("tool_calls") or ():
                    shown = await self._step(env, _tool_action(call["function"]), steps)
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": shown})
        paid = [float(step.reward) for step in steps[1:] if step.reward is not None]
        total = sum(paid if self.reward == "sum" else paid[-1:])
        return {"reward": total, "done": steps[-1].done, "steps": len(steps) - 1}

    @contextlib.asynccontextmanager
    async def _session(self, row: Row) -> AsyncIterator[tuple[Any, Any]]:
        """Gives a client and its first result, once the server has room for another session."""
        # All episodes of a group must begin alike, or their rewards could not be compared.
        seed = zlib.crc32(json.dumps(row).encode()) if row.get("seed") is None else row["seed"]
        while True:
            async with self._client(base_url=self.url) as env:
                try:
                    first = await env.reset(**{"seed": seed} | (row.get("reset") or {}))
                except RuntimeError as error:
                    if "CAPACITY_REACHED" not in str(error):
                        raise
                else:
                    yield env, first
                    return
            await asyncio.sleep(random.uniform(0.1, 0.5))

    async def _action_schema(self) -> dict[str, Any]:
        async with http_client(self.url) as server:
            schema = (await server.get("schema")).raise_for_status().json()["action"]
        schema["properties"].pop("metadata", None)
        if self.action and self.action not in schema["properties"]:
            fields = ", ".join(schema["properties"])
            raise RewardError(f"agent.args.action must be a field of the action: {fields}")
        return schema

    async def _step(self, env: Any, action: dict[str, Any] | None, steps: list[Any]) -> str:
        """Adds an action's result to `steps`, and returns what the model is told."""
        if steps[-1].done:
            return ""
        if action is not None:
            try:
                steps.append(await env.step(action))
                return self._shown(steps[-1].observation)
            except RuntimeError as error:
                if "VALIDATION_ERROR" not in str(error):
                    raise
        return "That is no valid action."

    def _shown(self, observation: dict[str, Any]) -> str:
        if "tool_name" in observation:
            result = observation.get("error") or observation.get("result")
            if isinstance(result, dict) and isinstance(result.get("content"), list):
                return "".join(part.get("text") or "" for part in result["content"])
            return _text(result)
        if self.observation:
            return _text(observation[self.observation])
        fields = {k: v for k, v in observation.items() if k != "metadata" and v is not None}
        return _text(fields if len(fields) > 1 else next(iter(fields.values()), ""))


async def _reply(policy: httpx.AsyncClient, messages: list[Message], tools: Any) -> Message | None:
    """Returns the model's next message, or None once it is out of turns or of context."""
    body = {"model": "policy", "messages": messages, "tools": tools}
    answer = (await policy.post("chat/completions", json=body)).json()
    if "error" not in answer:
        return answer["choices"][0]["message"]
    if answer["error"]["code"] in _LIMITS:
        return None
    raise RewardError(answer["error"]["message"])


async def _tools(env: Any) -> list[dict[str, Any]]:
    listed = (await env.step({"type": "list_tools"})).observation["tools"]
    functions = [
        {"name": t["name"], "description": t["description"], "parameters": t["input_schema"]}
        for t in listed
    ]
    return [{"type": "function", "function": function} for function in functions]


def _opening(row: Row, *texts: str) -> list[Message]:
    """Returns the row's messages, with the texts joined to its last: templates want turns."""
    messages, text = as_chat(row["prompt"], None), "\n\n".join(filter(None, texts))
    if text and messages[-1]["role"] == "user" and isinstance(messages[-1]["content"], str):
        messages[-1]["content"] += f"\n\n{text}"
    elif text:
        messages.append({"role": "user", "content": text})
    return messages


def _only_field(schema: dict[str, Any]) -> str | None:
    """Returns the action's only field, or only required one, if plain text can fill it."""
    names = schema.get("required") or list(schema["properties"])
    kinds = [schema["properties"][name].get("type") for name in names]
    return names[0] if len(names) == 1 and kinds[0] not in ("object", "array", None) else None


def _action(reply: Message, field: str | None) -> dict[str, Any] | None:
    text = reply.get("content") or ""
    text = tagged(text) or text.strip()
    return {field: text} if field else _object_in(text)


def _tool_action(function: dict[str, str]) -> dict[str, Any]:
    arguments = _object_in(function["arguments"])
    return {"type": "call_tool", "tool_name": function["name"], "arguments": arguments}


def _object_in(text: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text[text.index("{") : text.rindex("}") + 1])
    return None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
