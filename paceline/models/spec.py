"""Describes a model but for its weights. The trainer reads this first, and sends it to replicas."""

import hashlib
import json
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from paceline.config import Config
from paceline.config.schema import ModelConfig
from paceline.errors import PacelineError, first_line
from paceline.models.architecture import has_own_code, is_causal_lm, is_image_text
from paceline.models.dims import ModelDims
from paceline.models.families.base import ModelFamily
from paceline.models.families.registry import family_of
from paceline.models.hub import check_model
from paceline.models.probe import probe
from paceline.models.quantization import quantization_of
from paceline.models.template import TemplateKwargs, check_kwargs
from paceline.models.transfer import read_files
from paceline.models.validate import DEFAULT_PROMPT_ROOM, rope_switch
from paceline.models.vision import Vision


@dataclass(frozen=True)
class ModelSpec:
    """A model's config, tokenizer and family, with the dtype and length that a run gives it."""

    folder: Path
    config: Any
    """The Transformers config, of the model once it is dequantised."""
    tokenizer: Any
    dtype: torch.dtype
    max_length: int
    vision: Vision | None = None
    quantization: dict[str, Any] = field(default_factory=dict)
    """The `quantization_config` of the files in `folder`."""
    has_other_template: bool = False
    """Whether `model.chat_template` replaces the folder's own."""
    chat_template_kwargs: TemplateKwargs = field(default_factory=dict)
    why_no_images: str = "this run takes no images: set model.images=true"
    """The error for a prompt with an image, if there is no `vision`."""
    code_source: ModelConfig | None = None
    """Where other processes find the model's own code, if that is trusted."""

    @classmethod
    def load(cls, folder: Path, run: Config, device: torch.device) -> Self:
        length = run.longest_completion + DEFAULT_PROMPT_ROOM
        return cls.of(folder, run.model, device, length, prefers_text=True)

    @classmethod
    def of(
        cls,
        folder: Path,
        model: ModelConfig,
        device: torch.device,
        length: int,
        *,
        prefers_text: bool = False,
    ) -> Self:
        """Reads a model's folder. `length` is the most that `model.max_length` defaults to.

        With `prefers_text`, a model that can do without images takes none by default.
        """
        quantization = quantization_of(check_model(ModelConfig(name=str(folder.absolute()))))
        config = read_config(folder, model)
        try:
            tokenizer = _load_tokenizer(folder, model.trust_remote_code)
            takes_images = model.images
            if takes_images is None:
                takes_images = not (prefers_text and is_causal_lm(config))
            if takes_images or not tokenizer.chat_template:
                tokenizer.chat_template = _processor_template(folder) or tokenizer.chat_template
            if model.chat_template:
                tokenizer.chat_template = model.chat_template.read_text("utf-8")
        except Exception as error:
            raise PacelineError(f"cannot load {model.name}: {first_line(error)}") from None
        check_kwargs(tokenizer.chat_template, model.chat_template_kwargs)
        automatic = "bfloat16" if device.type == "cuda" else "float32"
        dtype = getattr(torch, automatic if model.dtype == "auto" else model.dtype)
        spec = cls(
            folder,
            config,
            tokenizer,
            dtype,
            _max_length(config, model, length),
            quantization=quantization,
            code_source=model if model.trust_remote_code else None,
            has_other_template=bool(model.chat_template),
            chat_template_kwargs=model.chat_template_kwargs,
        )
        if not is_image_text(config):
            spec = replace(spec, why_no_images=f"a {config.model_type} model takes no images")
        elif takes_images:
            spec = spec._with_vision(model.max_image_tokens)
        if model.images and not spec.vision:
            raise PacelineError(f"{model.name}: {spec.why_no_images}")
        return spec

    def _with_vision(self, max_image_tokens: int) -> Self:
        """Returns a spec that shows the model images, or one that says why it cannot."""
        try:
            vision = Vision(self.folder, self.config, self.tokenizer, max_image_tokens)
            cause = probe(seeing := replace(self, vision=vision)).failure
        except Exception as error:
            cause = first_line(error).partition(". ")[0]
        reason = f"this {self.config.model_type} model takes no images here: {cause}"
        return replace(self, why_no_images=reason) if cause else seeing

    @property
    def family(self) -> ModelFamily:
        return ModelFamily() if has_own_code(self.config) else family_of(self.config.model_type)

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def dims(self) -> ModelDims:
        return ModelDims.of(self.config.to_dict())

    def resolve(self, run: Config) -> Config:
        """Returns `run` with nothing about the model left for a replica to decide."""
        dtype = str(self.dtype).removeprefix("torch.")
        # The chat template travels inside the tokenizer's files.
        update = {"dtype": dtype, "max_length": self.max_length, "chat_template": None}
        update["images"] = bool(self.vision)
        resolved: dict[str, Any] = {"model": run.model.model_copy(update=update)}
        if run.refit.stage == "auto" and run.rollout.time_shared:  # Such a GPU has no room.
            resolved["refit"] = run.refit.model_copy(update={"stage": "never"})
        return run.model_copy(update=resolved)

    def end_ids(self) -> set[int]:
        """Returns the EOS ids. Chat models often list one in generation_config.json alone."""
        sources = [self.config.get_text_config(), self.tokenizer]
        if (self.folder / "generation_config.json").exists():
            sources.append(transformers.GenerationConfig.from_pretrained(self.folder))
        ids = [getattr(source, "eos_token_id", None) for source in sources]
        return {
            i for one in ids if one is not None for i in (one if isinstance(one, list) else [one])
        }

    def save_without_weights(self, folder: str | Path) -> None:
        """Writes the config and tokenizer. No engine can obey the generation config it omits."""
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.vision:
            self.vision.processor.save(Path(folder))
        for path in self.folder.glob("*.py") if self.code_source else ():
            shutil.copyfile(path, Path(folder, path.name))

    def files(self) -> dict[str, bytes]:
        """Returns what a replica needs to build the same spec, by file name."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_without_weights(folder)
            return read_files(Path(folder))


def digests(files: dict[str, bytes], run: Config) -> dict[str, str]:
    """Hashes what a replica's engine is built from. It cannot serve a trainer that differs."""
    of_the_fleet = {"replicas", "lease", "stall_timeout", "max_retries", "max_restarts"}
    engine = run.rollout.model_dump(exclude=of_the_fleet), run.trainer.router_replay
    model = run.model.dtype, run.model.max_length, run.model.chat_template_kwargs
    views = run.by_environment().items()
    teachers = {name: view.teacher.model_dump(exclude={"weight"}) for name, view in views}
    parts = {
        "model": files["config.json"],
        "tokenizer": b"".join(files[name] for name in sorted(files) if name != "config.json"),
        "engine settings": repr((model, engine)).encode(),
        "teacher": repr(teachers).encode(),
        "adapter": run.lora.model_dump_json(exclude={"start"}).encode(),
    }
    return {name: hashlib.sha256(part).hexdigest() for name, part in parts.items()}


def read_config(folder: Path, model: ModelConfig) -> Any:
    """Returns the Transformers config of the model in a folder, once it is dequantised."""
    is_trusted = model.trust_remote_code
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted)
    except Exception as error:
        if not is_trusted and "trust_remote_code" in str(error):
            raise PacelineError(
                f"{model.name} needs the Python code that comes with it: if you trust that, set "
                "model.trust_remote_code=true, or pass --trust-remote-code"
            ) from None
        raise PacelineError(f"cannot load {model.name}: {first_line(error)}") from None
    if not (is_causal_lm(config) or is_image_text(config)):
        raise PacelineError(f"{model.name} is a {config.model_type}, not a causal LM")
    _drop_quantization(config)
    return config


def _drop_quantization(config: Any) -> None:
    vars(config).pop("quantization_config", None)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            _drop_quantization(part)


def _load_tokenizer(folder: Path, is_trusted: bool) -> Any:
    # vLLM installs mistral_common, whose back end has no chat template and no special tokens in
    # text. Some of Mistral's tokenizer.json files split text otherwise than their tekken.json.
    mistral = {"mistral_format": False, "fix_mistral_regex": True}
    options = mistral if (folder / "tekken.json").exists() else {}
    return transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=is_trusted, **options
    )


def _processor_template(folder: Path) -> str | None:
    """Returns the chat template that knows images, which older folders keep in a file apart."""
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes())["chat_template"] if path.exists() else None


def _max_length(config: Any, model: ModelConfig, default: int) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30
    if model.max_length and model.max_length > limit:
        raise PacelineError(f"model.max_length is above the {limit} tokens that the model takes")
    switch = rope_switch(config.get_text_config().to_dict())
    return model.max_length or min(limit, default, switch or limit)
