"""Loads a model into this process, for async code and for blocking code."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch

from paceline.config.load import flattened, validated
from paceline.config.rollout import RolloutConfig
from paceline.config.schema import ModelConfig
from paceline.errors import PacelineError, describe
from paceline.images import ImageError, Source
from paceline.models import chat, hf
from paceline.models.hub import check_model, model_folder
from paceline.models.spec import ModelSpec
from paceline.models.template import TemplateKwargs, check_kwargs
from paceline.torch_utils.devices import default_device
from paceline.types import Version
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.runner import EngineRunner
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.inference.generator import Generator, Output, collect

T = TypeVar("T")
Prompt = str | list[dict[str, Any]]

DEFAULT_MAX_LENGTH = 32_768


class EncodingError(PacelineError):
    """The chat template or the tokenizer rejects one prompt."""


class Sampling(SamplingParams):
    """The sampling options that `generate` and `stream` take as keywords."""


class AsyncModel(AbstractContextManager["AsyncModel"]):
    """A model with its own engine. Concurrent calls share batches."""

    def __init__(
        self,
        name: str | Path,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        engine: str = "auto",
        dtype: str = "auto",
        max_length: int | None = None,
        max_batch: int | None = None,
        chat_template: str | Path | None = None,
        chat_template_kwargs: TemplateKwargs | None = None,
        max_image_tokens: int = 1280,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
        expert_parallel: int = 1,
        nodes: int = 1,
        rendezvous: str | None = None,
    ) -> None:
        """Blocks until the model has loaded."""
        given: dict[str, Any] = {"name": str(name), "dtype": dtype, "max_length": max_length}
        given |= {"revision": revision, "trust_remote_code": trust_remote_code}
        given["chat_template"] = chat_template and str(chat_template)
        given["chat_template_kwargs"] = chat_template_kwargs or {}
        given["max_image_tokens"] = max_image_tokens
        anchored = {key.partition(".")[2]: v for key, v in flattened({"model": given}).items()}
        model = validated(ModelConfig, anchored)
        given = {"engine": engine, "max_running": max_batch, "nodes": nodes}
        given |= {"tensor_parallel": tensor_parallel, "pipeline_parallel": pipeline_parallel}
        settings = validated(RolloutConfig, given | {"expert_parallel": expert_parallel})
        check_model(model)
        device = default_device()
        spec = ModelSpec.of(model_folder(model), model, device, DEFAULT_MAX_LENGTH)
        runner = EngineRunner(EngineConfig(settings, spec, device, rendezvous=rendezvous))
        try:
            runner.started.result()  # vLLM changes torch's default dtype while it builds.
            weights = hf.named_weights(hf.load_model(spec, torch.device("cpu")))
            runner.swap(weights, Version("local", 0))
        except BaseException:
            runner.close()
            raise
        self.tokenizer, self.generator = spec.tokenizer, Generator(runner, spec, spec.end_ids())

    def stream(
        self,
        prompt: Prompt,
        *,
        images: Iterable[Source] = (),
        raw: bool = False,
        tools: chat.Tools = None,
        chat_template_kwargs: TemplateKwargs | None = None,
        **sampling: Any,
    ) -> AsyncGenerator[Output, None]:
        """Yields pieces. Text becomes a user message unless `raw`. Takes the fields of Sampling."""
        spec, as_chat = self.generator.spec, False if raw else None
        check_kwargs(spec.tokenizer.chat_template, chat_template_kwargs or {})
        if chat_template_kwargs and raw and isinstance(prompt, str):
            raise PacelineError("chat_template_kwargs cannot apply to a raw prompt")
        try:
            ids, loaded_images = chat.encode_with_images(
                spec, prompt, images, as_chat, tools=tools, kwargs=chat_template_kwargs
            )
        except (ImageError, chat.ToolsError):
            raise
        except Exception as error:
            raise EncodingError(f"cannot encode the prompt: {describe(error)}") from None
        return self.generator.stream(ids, Sampling(**sampling), loaded_images)

    async def generate(self, prompt: Prompt, **options: Any) -> Output:
        """Returns the whole completion. Takes the arguments of `stream`."""
        return await collect(self.stream(prompt, **options))

    def close(self) -> None:
        self.generator.runner.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class Model(AbstractContextManager["Model"]):
    """Wraps `AsyncModel` in blocking calls, which any number of threads may make at once."""

    def __init__(self, name: str | Path, **options: Any) -> None:
        self._model, self._loop = AsyncModel(name, **options), asyncio.new_event_loop()
        self.tokenizer = self._model.tokenizer
        threading.Thread(target=self._loop.run_forever, name="model", daemon=True).start()

    def generate(self, prompt: Prompt, **options: Any) -> Output:
        return self._wait(self._model.generate(prompt, **options))

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Output]:
        """Samples all prompts in the same batches, and returns their outputs in order."""

        async def together() -> list[Output]:
            tasks = [asyncio.create_task(self._model.generate(p, **options)) for p in prompts]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        return self._wait(together())

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Output]:
        async def begin() -> AsyncGenerator[Output, None]:
            return self._model.stream(prompt, **options)

        async def next_piece() -> Output | None:
            return await anext(pieces, None)

        pieces = self._wait(begin())
        try:
            yield from iter(lambda: self._wait(next_piece()), None)
        finally:
            asyncio.run_coroutine_threadsafe(pieces.aclose(), self._loop)

    def close(self) -> None:
        self._model.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.
