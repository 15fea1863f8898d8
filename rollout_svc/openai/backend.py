"""From a request's prompt to streams of output. Agents' episodes replace parts of this."""

import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from paceline.errors import PacelineError, describe
from paceline.images import Image, ImageError, Message, separate
from paceline.models import chat
from paceline.thinking import after_thinking, open_thinking_tag
from rollout_svc.inference.generator import Generator, Output, Sampling, TooLongError, derived_seed
from rollout_svc.openai.call_format import check_call_format
from rollout_svc.openai.requests import ApiError, ChatRequest, Common, CompletionRequest
from rollout_svc.openai.sources import Allowed

_TAIL_TOKENS = 64  # Enough for any tag that opens thinking, at one byte a token.


class Backend:
    def __init__(self, generator: Generator, name: str) -> None:
        self.generator, self.name, self.tokenizer = generator, name, generator.spec.tokenizer

    def load_images(self, request: ChatRequest, allowed: Allowed) -> tuple[Image, ...]:
        """The request's images, decoded. Blocks."""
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
    ) -> tuple[list[list[int]], Sampling]:
        """Each prompt's ids, and how to sample. Raises for whatever would fail later."""
        sampling = self.sampling(request)
        if isinstance(request, CompletionRequest):
            prompts = [self.encode(p, True) if isinstance(p, str) else p for p in request.prompts]
        else:
            assert isinstance(request, ChatRequest)
            prompts = [self.encode(self._render(request), False)]
        if images and (vision := self.generator.spec.vision):
            prompts = [vision.expand(prompts[0], images)]
        for prompt in prompts:
            self.generator.room(prompt, sampling)
        return prompts, sampling

    def sampling(self, request: Common) -> Sampling:
        if request.model != self.name:
            message = f"the model {request.model[:200]!r} is not served here: {self.name!r} is"
            raise ApiError(404, message, "model_not_found", "model")
        return request.sampling()

    def encode(self, text: str, is_raw: bool) -> list[int]:
        if len(text) > chat.MAX_CHARACTERS_A_TOKEN * (limit := self.generator.spec.max_length):
            raise TooLongError(f"the prompt has {len(text)} characters: over {limit} tokens")
        if is_raw:
            return chat.encode(self.tokenizer, text, chat=False)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def stream(
        self, prompt: list[int], sampling: Sampling, index: int, images: tuple[Image, ...] = ()
    ) -> AsyncGenerator[Output, None]:
        if index and sampling.seed is not None:
            sampling = dataclasses.replace(sampling, seed=derived_seed(sampling.seed, index))
        return self.generator.stream(prompt, sampling, images)

    def is_thinking(self, request: Common, prompt: list[int]) -> bool:
        """Returns whether the reply to a chat begins inside the model's thinking."""
        if not isinstance(request, ChatRequest):
            return False
        last = request.messages[-1]
        if last.role == "assistant" and isinstance(last.content, str) and last.content:
            return after_thinking(last.content) is None  # The reply continues this message.
        return bool(open_thinking_tag(self.tokenizer.decode(prompt[-_TAIL_TOKENS:])))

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
