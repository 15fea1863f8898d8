"""A learner holds the model and its optimizer. It is synchronous and lives on one thread."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.models.experts import has_routers
from paceline.models.files import Read
from paceline.models.fit import check_trainer
from paceline.models.megatron.names import why_unsupported
from paceline.models.spec import ModelSpec
from paceline.preflight import is_installed, require_installed
from paceline.types import Floats
from refit.plan import Weights
from trainer_svc.packing import Pack

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    """What one forward pass found, for each target of its pack."""

    logprobs: Floats
    losses: Floats


class Learner(Protocol):
    """One rank's part. With several ranks, all make the same calls, with as many packs each."""

    lane: int
    """Ranks of one lane take the same packs. Lanes are data-parallel."""
    is_sharded: bool
    """Whether `weights` needs every rank."""

    def accumulate(self, packs: Sequence[Pack]) -> list[Pass]:
        """Adds the gradient of the summed loss. Only a last pipeline stage has results."""

    def logprobs(self, packs: Sequence[Pack]) -> list[Floats]:
        """Of each pack's targets. Leaves the gradient alone."""

    def step(self, divisor: int, lr: float | None = None) -> float:
        """Reduces the gradient, divides it by `divisor`, which counts all ranks, clips and updates.

        Returns its norm. If that is not finite, weights and optimizer stay as they were.
        """

    def weights(self) -> Weights:
        """What engines run: whole tensors in Transformers' names and order, one at a time."""

    def state(self) -> Weights:
        """Likewise the master weights and optimizer state. Any learner and layout loads it."""

    def load_state(self, read: Read) -> None: ...

    def tensors(self) -> Iterable[Tensor]:
        """All that it keeps on its device."""


def make_learner(config: Config, spec: ModelSpec, device: torch.device) -> Learner:
    name, reason = choose_learner(config, spec, device)
    log.info("Learner: %s, as %s", name, reason)
    if name == "megatron":
        from trainer_svc.learners.megatron import MegatronLearner

        return MegatronLearner(config, spec, device)
    from trainer_svc.learners.transformers import TransformersLearner

    return TransformersLearner(config, spec, device)


def choose_learner(config: Config, spec: ModelSpec, device: torch.device) -> tuple[str, str]:
    """Its name, and the reason. Raises if the settings do not fit the model."""
    check_trainer(config, spec.shape, spec.max_length)
    if config.trainer.router_replay and not has_routers(spec.config):
        raise PacelineError(f"trainer.router_replay is for Qwen3-MoE, not {spec.config.model_type}")
    lacking = why_unsupported(spec.config)
    if not any(spec.folder.glob("*.safetensors")):
        lacking = lacking or "weights that are not safetensors"
    lacking = "LoRA" if config.lora.rank else lacking
    if config.trainer.needs_megatron and lacking:
        raise PacelineError(
            f"the Megatron learner does not support {lacking}: use trainer.backend=transformers"
        )
    if config.trainer.backend != "auto":
        return config.trainer.backend, "configured"
    if config.trainer.splits_model:
        require_installed("megatron", "trainer.backend")
        return "megatron", "the parallel sizes need it"
    if device.type != "cuda":
        return "transformers", "there is no GPU"
    if not is_installed("megatron"):
        return "transformers", "Megatron-Core is not installed"
    if lacking:
        return "transformers", f"the Megatron learner does not support {lacking}"
    return "megatron", "it is installed and there is a GPU"
