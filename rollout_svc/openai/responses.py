"""Reads a request to /v1/responses as the chat that it stands for. Nothing is stored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from rollout_svc.openai.json_size import check_size
from rollout_svc.openai.requests import (
    ApiError,
    ChatRequest,
    Items,
    StreamOptions,
    Strict,
    TextFormat,
)


class _Text(BaseModel):  # Items ignore unknown keys, as clients send our own back whole.
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _Image(BaseModel):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "high"] | None = None


_Content = str | Items[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(BaseModel):
    content: Items[_Text] | None = None
    summary: Items[_Text] = Field(default_factory=list)


class _Call(BaseModel):
    call_id: str
    name: str
    arguments: str


class _CallOutput(BaseModel):
    call_id: str
    output: _Content


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CallOutput, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type", "message"))[:50] if type(item) is dict else None
    ),
]


class _Tool(Strict):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _NamedChoice(Strict):
    type: Literal["function"]
    name: str


class _Effort(Strict):
    effort: str | None = None
    summary: Literal["auto"] = "auto"  # The reasoning itself comes back.


class _TextOptions(Strict):
    format: TextFormat = TextFormat()


class _Request(Strict):
    model: str
    input: Items[_Item] | str
    instructions: str = ""
    max_output_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    stream: bool = False
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Effort = _Effort()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    previous_response_id: str = ""
    # Taken only at the values that change nothing.
    store: Literal[False] = False
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    include: Items[Literal["reasoning.encrypted_content"]] = Field(default_factory=list)
    text: _TextOptions = _TextOptions()
    stream_options: StreamOptions = StreamOptions()
    metadata: dict[str, Any] = Field(default_factory=dict)
    prompt_cache_key: str = ""
    user: str = ""


_AS_IN_A_CHAT = {
    "model", "temperature", "top_p", "stream", "parallel_tool_calls", "chat_template_kwargs"
}  # fmt: skip


def parse_as_chat(body: bytes) -> ChatRequest:
    check_size([body])
    request = _Request.model_validate_json(body)
    if request.previous_response_id:
        message = "responses are not stored: send the earlier items in input"
        raise ApiError(400, message, param="previous_response_id")
    choice: Any = request.tool_choice
    if isinstance(choice, _NamedChoice):
        choice = {"type": "function", "function": {"name": choice.name}}
    functions = (t.model_dump(exclude={"type", "strict"}, exclude_none=True) for t in request.tools)
    fields = request.model_dump(include=_AS_IN_A_CHAT, exclude_unset=True) | {
        "messages": _messages(request),
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": choice,
        "max_tokens": request.max_output_tokens,
        "reasoning_effort": request.reasoning.effort,
    }
    return ChatRequest.model_validate(fields).checked()


def _messages(request: _Request) -> list[dict[str, Any]]:
    """Returns the input as messages. The items of one reply make one message again."""
    given, system = request.input, {"role": "system", "content": request.instructions}
    messages: list[dict[str, Any]] = [system] if request.instructions else []

    def reply(key: str) -> list[Any]:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1].setdefault(key, [])

    for item in [_Message(role="user", content=given)] if isinstance(given, str) else given:
        match item:
            case _Reasoning():
                reply("reasoning_content").extend(
                    part.text for part in item.content or item.summary
                )
            case _Call():
                function = {"name": item.name, "arguments": item.arguments}
                reply("tool_calls").append({"id": item.call_id, "function": function})
            case _Message(role="assistant"):
                reply("content").extend(_parts(item.content))
            case _Message():
                messages.append({"role": item.role, "content": _parts(item.content)})
            case _CallOutput():
                result = {"tool_call_id": item.call_id, "content": _parts(item.output)}
                messages.append({"role": "tool"} | result)
    return [
        m | {"reasoning_content": "".join(m.get("reasoning_content", ())) or None} for m in messages
    ]


def _parts(content: _Content) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, _Text)
        else {"type": "image_url", "image_url": {"url": part.image_url}}
        for part in content
    ]
