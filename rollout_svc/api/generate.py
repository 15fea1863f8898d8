"""Serves the Generate call, which takes text and returns text."""

from typing import Any

import grpc

from paceline.config import Config
from paceline.errors import PacelineError, describe
from paceline.models import chat
from paceline.net.server import MAX_GENERATIONS, Limit
from paceline.v1 import generate_pb2 as pb
from rollout_svc.engines.runner import WrongVersionError
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.inference.generator import Generator, collect


class GenerateService:
    def __init__(self, generator: Generator, config: Config) -> None:
        self._generator, self._limit = generator, Limit(MAX_GENERATIONS, "generations")
        self._config = config

    def follow(self, config: Config) -> None:
        """Takes its defaults from the run that the replica is about to join."""
        self._config = config

    async def Generate(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> pb.GenerateResponse:
        async with self._limit.held(context):
            try:
                prompt = self._encode(request)
                params = self._params(request, len(prompt))
                self._generator.max_tokens(prompt, params)
            except PacelineError as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:2000])
            try:
                output = await collect(self._generator.stream(prompt, params))
            except WrongVersionError:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "it is waiting for weights")
            except Exception as error:
                await context.abort(grpc.StatusCode.INTERNAL, describe(error)[:2000])
            return pb.GenerateResponse(
                text=output.text,
                version=output.versions[0],
                last_version=output.versions[-1],
                finish_reason=output.finish_reason or "",
                prompt_tokens=len(prompt),
                completion_tokens=len(output.tokens),
            )

    def _encode(self, request: pb.GenerateRequest) -> list[int]:
        spec, data = self._generator.spec, self._config.data
        if bool(request.prompt) == bool(request.messages) or (request.raw and request.messages):
            raise PacelineError("give either a prompt, which may be raw, or messages")
        size = len(request.prompt) + sum(1 + len(m.role + m.content) for m in request.messages)
        if size > chat.MAX_CHARACTERS_A_TOKEN * spec.max_length:
            raise PacelineError(f"the prompt has {size} characters: over {spec.max_length} tokens")
        if not all(message.role for message in request.messages):
            raise PacelineError("each message needs a role")
        messages = [{"role": m.role, "content": m.content} for m in request.messages]
        prompt, as_chat = request.prompt or messages, False if request.raw else data.chat
        try:
            return chat.encode(
                spec.tokenizer,
                prompt,
                as_chat,
                data.system_prompt,
                kwargs=spec.chat_template_kwargs,
            )
        except Exception as error:
            raise PacelineError(f"cannot encode the prompt: {describe(error)}") from None

    def _params(self, request: pb.GenerateRequest, prompt_length: int) -> SamplingParams:
        run, room = self._config.sampling, self._generator.spec.max_length - prompt_length
        options: dict[str, Any] = {
            "max_tokens": max(1, min(run.max_new_tokens, room)),
            "temperature": run.temperature,
            "top_p": run.top_p,
            "top_k": run.effective_top_k,
            "seed": None,
        }
        options |= {name: getattr(request, name) for name in options if request.HasField(name)}  # type: ignore[arg-type]
        return SamplingParams(stop=list(request.stop), **options)
