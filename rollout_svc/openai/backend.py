"""Connects the OpenAI front to an engine."""

import re
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from paceline.images import MAX_IMAGES, MAX_PROMPT_PIXELS, Image, ImageError, Message, separate
from paceline.models import chat
from paceline.thinking import open_thinking_tag, unclosed_thinking_tag
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.inference.generator import Generator, Output, TooLongError, derived_seed
from rollout_svc.openai.parsing.detect import call_format_of
from rollout_svc.openai.parsing.reply import ReplyRules
from rollout_svc.openai.rendering import render
from rollout_svc.openai.requests import ApiError, ChatRequest, Common, CompletionRequest
from rollout_svc.openai.sources import Allowed
from rollout_svc.openai.steering import Job, steered


class Backend:
    """Turns a request's prompts into streams of output. An agent's episode overrides parts."""

    def __init__(self, generator: Generator, name: str) -> None:
        self.generator, self.name, self.tokenizer = generator, name, generator.spec.tokenizer

    def load_images(self, request: ChatRequest, allowed: Allowed) -> tuple[Image, ...]:
        """Returns the request's images, and blocks while it fetches and decodes them."""
        vision, limit = self.generator.spec.vision, self.generator.spec.max_length
        if not vision:
            raise ImageError(self.generator.spec.why_no_images)
        if request.num_images > MAX_IMAGES:
            raise TooLongError(f"a prompt may have {MAX_IMAGES} images, not {request.num_images}")
        sources = separate(_messages(request))[1]
        images = tuple(vision.open(allowed.admit(source)) for source in sources)
        if (num_image_tokens := sum(map(vision.num_image_tokens, images))) >= limit:
            raise TooLongError(
                f"the images take {num_image_tokens} tokens, but the context holds {limit}"
            )
        if sum(image.height * image.width for image in images) > MAX_PROMPT_PIXELS:
            raise TooLongError(f"a prompt's images may have {MAX_PROMPT_PIXELS:,} pixels in all")
        return tuple(Image.raw(image.height, image.width, image.rgb) for image in images)

    def prepare(self, request: Common, images: tuple[Image, ...] = ()) -> list[Job]:
        """Returns a job for each prompt. Raises for whatever would fail later."""
        params = self.sampling_params(request)
        if isinstance(request, ChatRequest):
            return [self._chat_job(request, params, images)]
        assert isinstance(request, CompletionRequest)
        prompts = [self.encode(p, True) if isinstance(p, str) else p for p in request.prompts]
        for prompt in prompts:
            self.generator.max_tokens(prompt, params)
        return [Job(prompt, params, unexpanded=prompt) for prompt in prompts]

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

    def stream(self, job: Job, index: int) -> AsyncGenerator[Output, None]:
        if index and job.params.seed is not None:
            params = replace(job.params, seed=derived_seed(job.params.seed, index))
            job = replace(job, params=params)
        return steered(self.generator, job)

    def _chat_job(
        self, request: ChatRequest, params: SamplingParams, images: tuple[Image, ...]
    ) -> Job:
        spec = self.generator.spec
        messages: Any = separate(_messages(request))[0]
        if images and spec.vision:
            marks = self.tokenizer.convert_ids_to_tokens([spec.vision.marker, spec.vision.token])
            messages = [_without(marks, m) if m["role"] == "assistant" else m for m in messages]
        text = render(spec, request, messages)
        rules, ids = self._rules(request, text), self.encode(text, False)
        prompt = spec.vision.expand(ids, images) if images and spec.vision else ids
        forced = self.tokenizer.encode(rules.forced, add_special_tokens=False)
        self.generator.max_tokens(prompt + forced, params)
        return Job(prompt, params, images, rules, text, ids)

    def _rules(self, request: ChatRequest, text: str) -> ReplyRules:
        last, open_tag = request.messages[-1], open_thinking_tag(text)
        if last.role == "assistant" and isinstance(last.content, str) and last.content:
            open_tag = unclosed_thinking_tag(last.content)  # The reply continues this message.
        if not request.offered_tools:
            return ReplyRules(open_tag)
        form, forced = call_format_of(self.tokenizer), ""
        if request.forces_a_call:
            names = [request.forced_tool] if request.forced_tool else request.tool_names
            forced = form.example.replace("NAME", names[0]) if len(names) == 1 else form.openings[0]
        takes_one_call = not request.parallel_tool_calls or bool(request.forced_tool)
        return ReplyRules(open_tag, form, request.tools, takes_one_call, forced)


def _messages(request: ChatRequest) -> list[Message]:
    return [message.for_template() for message in request.messages]


def _without(marks: list[str], value: Any) -> Any:
    """Returns a reply without the image tokens that a model sampled, as they stand for no image."""
    if isinstance(value, dict):
        return {key: _without(marks, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(marks, item) for item in value]
    return re.sub("|".join(map(re.escape, marks)), "", value) if isinstance(value, str) else value
