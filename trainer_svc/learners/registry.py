"""Chooses a learner, and builds it."""

import logging

import torch

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.extras import is_installed, require_installed
from paceline.models.lora.peft_folder import saved_scale
from paceline.models.lora.targets import adapter_layout
from paceline.models.megatron.support import check_shards, megatron_lacks
from paceline.models.moe import check_replay
from paceline.models.probe import probe
from paceline.models.spec import ModelSpec
from paceline.models.validate import check_trainer
from trainer_svc.learners.base import Learner

log = logging.getLogger(__name__)


def make_learner(config: Config, spec: ModelSpec, device: torch.device) -> Learner:
    name, reason = choose_learner(config, spec, device)
    log.info("Learner: %s, as %s", name, reason)
    sizes = config.trainer.micro_batch_tokens, config.trainer.recompute or False
    log.info("The learner has micro_batch_tokens=%d and recompute=%s", *sizes)
    if name == "megatron":
        from trainer_svc.learners.megatron.learner import MegatronLearner

        return MegatronLearner(config, spec, device)
    from trainer_svc.learners.hf.learner import TransformersLearner

    return TransformersLearner(config, spec, device)


def choose_learner(config: Config, spec: ModelSpec, device: torch.device) -> tuple[str, str]:
    """Returns the learner's name and the reason. Raises if the settings do not fit the model."""
    check_trainer(config, spec.dims, spec.max_length)
    if config.trainer.router_replay:
        check_replay(spec)
    if config.lora.start and config.lora.rank:
        saved_scale(config.lora.start, config.lora.rank)
    layout = adapter_layout(spec, config.lora)
    if config.trainer.context_parallel > 1:
        _check_context_parallel(spec)
    lacking = megatron_lacks(spec)
    if not any(spec.folder.glob("*.safetensors")):
        lacking = lacking or "weights that are not safetensors"
    if layout and layout.needs_transformers:
        lacking = lacking or f"an adapter on {layout.needs_transformers}"
    if config.trainer.needs_megatron and lacking:
        raise PacelineError(
            f"the Megatron learner does not support {lacking}: use trainer.backend=transformers"
        )
    check_shards(spec, "trainer", config.trainer.parallel)
    if config.trainer.backend != "auto":
        return config.trainer.backend, "configured"
    if config.trainer.splits_model:
        require_installed("megatron", "trainer.backend")
        return "megatron", "the parallel sizes need it"
    if device.type != "cuda":
        return "transformers", "there is no GPU"
    if config.lora.rank:
        return "transformers", "it keeps no second copy of LoRA's frozen weights on a GPU"
    if not is_installed("megatron"):
        return "transformers", "Megatron-Core is not installed"
    if lacking:
        return "transformers", f"the Megatron learner does not support {lacking}"
    if not spec.family.megatron_weights:
        return "transformers", "Megatron would run the same layers, and not compile them"
    return "megatron", "it is installed and there is a GPU"


def _check_context_parallel(spec: ModelSpec) -> None:
    if spec.vision:
        raise PacelineError("trainer.context_parallel does not support images: set it to 1")
    if failure := probe(spec).failure:
        raise PacelineError(
            f"trainer.context_parallel needs packed batches, which this {spec.config.model_type} "
            f"model cannot take, as {failure}: set it to 1"
        )
