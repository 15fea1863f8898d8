"""The request bodies of the OpenAI API. A setting that would be ignored is refused."""

import contextlib
import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.openai.json_size import MAX_TOKEN_IDS, MAX_VALUES, check_size

MAX_CHOICES = 128
MAX_MESSAGES = 4096
"""Some chat templates take time that grows with the square of their number."""

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""Such a list is checked only up to its first bad item, as errors cost far more than items."""


class ApiError(Exception):
    """An error with the HTTP status and the JSON body that OpenAI's clients expect."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ):
        super().__init__(message)
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status)
        kind = kind or ("server_error" if status >= 500 else "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Strict(BaseModel):
    """A part of a request, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        """Drops nulls, and every unknown key but the first, as one error is enough."""
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        unknown = next((k for k, v in given.items() if v is not None and k not in known), None)
        return {k: v for k, v in given.items() if v is not None and (k in known or k == unknown)}


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


Zero = Annotated[float, Field(ge=0, le=0)]


class Common(Strict):
    """Holds the settings that completions and chats share."""

    max_items: ClassVar[int] = MAX_VALUES

    model: str
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    stop: str | Items[str] = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Taken only at the values that change nothing.
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] = Field(default_factory=dict)
    user: str = ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        check_size([body], cls.max_items)
        return cls.model_validate_json(body)

    def sampling_params(self) -> SamplingParams:
        shared = self.model_dump(include={"temperature", "top_p", "top_k", "seed", "stop"})
        return SamplingParams(self.token_limit, top_logprobs=self.num_top_logprobs or 0, **shared)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def num_top_logprobs(self) -> int | None:
        """Returns how many top logprobs to list, or None for no logprobs at all."""
        raise NotImplementedError


class CompletionRequest(Common):
    max_items: ClassVar[int] = MAX_TOKEN_IDS

    prompt: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs


def _joined(content: Any) -> Any:
    """Joins parts that are all text into a string, which is all that many templates take."""
    is_text = isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    )
    return "".join(part["text"] for part in content) if is_text else content


class _TextPart(Strict):
    type: Literal["text"]
    text: str


class _ImageUrl(Strict):
    url: str
    detail: Literal["auto", "high"] = "auto"


class _ImagePart(Strict):
    type: Literal["image_url"]
    image_url: _ImageUrl


_Part = Annotated[_TextPart | _ImagePart, Field(discriminator="type")]


class _Function(BaseModel):
    name: str
    arguments: str


class _ToolCall(BaseModel):
    id: str = ""
    function: _Function


class _Message(Strict):
    model_config = ConfigDict(extra="ignore")  # Clients send our own replies back whole.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[_Part] | str, BeforeValidator(_joined)] = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Items[_ToolCall] | None = None
    # The template gets these under the name that it reads.
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    thinking: str | None = None
    thought: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        message["role"] = self.role.replace("developer", "system")
        for call in message.get("tool_calls", ()):  # Templates want the arguments as an object.
            with contextlib.suppress(ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            call["type"] = "function"
        return message


class TextFormat(Strict):
    type: Literal["text"] = "text"


class _Name(Strict):
    name: str


class _NamedChoice(Strict):
    type: Literal["function"]
    function: _Name


class ChatRequest(Common):
    messages: Annotated[Items[_Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    response_format: TextFormat = TextFormat()
    metadata: dict[str, Any] = Field(default_factory=dict)
    store: Literal[False] = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return super().parse(body).checked()

    def checked(self) -> Self:
        calls = (call for message in self.messages for call in message.tool_calls or ())
        check_size(call.function.arguments.encode() for call in calls)  # They are JSON in strings.
        is_offered = self.forced_tool is None or self.forced_tool in self.tool_names
        if self.forces_a_call and not (self.tools and is_offered):
            raise ApiError(400, "tool_choice asks for a tool that tools lacks", param="tool_choice")
        return self

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def forced_tool(self) -> str | None:
        return None if isinstance(self.tool_choice, str) else self.tool_choice.function.name

    @property
    def tool_names(self) -> list[str]:
        functions = (tool.get("function", tool) for tool in self.tools)
        return [str(f["name"]) for f in functions if isinstance(f, dict) and "name" in f]

    @property
    def num_images(self) -> int:
        lists = (message.content for message in self.messages if isinstance(message.content, list))
        return sum(isinstance(part, _ImagePart) for parts in lists for part in parts)

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        return self.tools if self.tools and self.tool_choice != "none" else None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None
