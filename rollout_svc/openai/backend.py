"""Connects the OpenAI front to an engine."""

import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from paceline.errors import PacelineError, describe
from paceline.images import Image, ImageError, Message, separate
from paceline.models import chat
from paceline.thinking import after_thinking
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.inference.generator import Generator, Output, TooLongError, derived_seed
from rollout_svc.inference.text import ends_in_thinking
from rollout_svc.openai.call_format import check_call_format
from rollout_svc.openai.requests import ApiError, ChatRequest, Common, CompletionRequest
from rollout_svc.openai.sources import Allowed


class Backend:
    """Turns a request's prompts into streams of output. An agent's episode overrides parts."""

    def __init__(self, generator: Generator, name: str) -> None:
        self.generator, self.name, self.tokenizer = generator, name, generator.spec.tokenizer

    def load_images(self, request: ChatRequest, allowed: Allowed) -> tuple[Image, ...]:
        """Returns the request's images, and blocks while it fetches and decodes them."""
        vision, limit = self.generator.spec.vision, self.generator.spec.max_length
        if not vision:
            raise ImageError("this model takes no images")
        sources = separate(_messages(request))[1]
        images = tuple(vision.open(allowed.admit(source)) for source in sources)
        if (num_image_tokens := sum(map(vision.num_image_tokens, images))) >= limit:
            raise TooLongError(
                f"the images take {num_image_tokens} tokens, but the context holds {limit}"
            )
        return tuple(Image.raw(image.height, image.width, image.rgb) for image in images)

    def prepare(
        self, request: Common, images: tuple[Image, ...] = ()
    ) -> tuple[list[list[int]], SamplingParams]:
        """Returns each prompt's ids and how to sample. Raises for whatever would fail later."""
        params = self.sampling_params(request)
        if isinstance(request, CompletionRequest):
            prompts = [self.encode(p, True) if isinstance(p, str) else p for p in request.prompts]
        else:
            assert isinstance(request, ChatRequest)
            prompts = [self.encode(self._render(request), False)]
        if images and (vision := self.generator.spec.vision):
            prompts = [vision.expand(prompts[0], images)]
        for prompt in prompts:
            self.generator.max_tokens(prompt, params)
        return prompts, params

    def sampling_params(self, request: Common) -> SamplingParams:
        if request.model != self.name:
            message = f"the model {request.model[:200]!r} is not served here: {self.name!r} is"
            raise ApiError(404, message, "model_not_found", "model")
        return request.sampling_params()

    def encode(self, text: str, is_raw: bool) -> list[int]:
        if len(text) > chat.MAX_CHARACTERS_A_TOKEN * (limit := self.generator.spec.max_length):
            raise TooLongError(f"the prompt has {len(text)} characters: over {limit} tokens")
        if is_raw:
            return chat.encode(self.tokenizer, text, chat=False)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def stream(
        self, prompt: list[int], params: SamplingParams, index: int, images: tuple[Image, ...] = ()
    ) -> AsyncGenerator[Output, None]:
        if index and params.seed is not None:
            params = dataclasses.replace(params, seed=derived_seed(params.seed, index))
        return self.generator.stream(prompt, params, images)

    def is_thinking(self, request: Common, prompt: list[int]) -> bool:
        """Returns whether the reply to a chat begins inside the model's thinking."""
        if not isinstance(request, ChatRequest):
            return False
        last = request.messages[-1]
        if last.role == "assistant" and isinstance(last.content, str) and last.content:
            return after_thinking(last.content) is None  # The reply continues this message.
        return ends_in_thinking(self.tokenizer, prompt)

    def _render(self, request: ChatRequest) -> str:
        if not self.tokenizer.chat_template:
            failure = chat.ToolsError if request.offered_tools else PacelineError
            raise failure("this model has no chat template: use /v1/completions")
        if request.offered_tools:
            check_call_format(self.tokenizer)
        messages: Any = separate(_messages(request))[0]
        try:
            return chat.render(self.tokenizer, messages, request.offered_tools)
        except chat.ToolsError:
            raise
        except Exception as error:
            raise PacelineError(f"the chat template failed: {describe(error)[:500]}") from None


def _messages(request: ChatRequest) -> list[Message]:
    return [message.for_template() for message in request.messages]
