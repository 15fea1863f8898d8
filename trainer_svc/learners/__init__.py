"""A learner holds the model and its optimizer. It is synchronous and lives on one thread."""

import logging
from dataclasses import dataclass
from typing import Protocol

import torch

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.models.files import Read
from paceline.models.megatron_names import why_unsupported
from paceline.models.spec import ModelSpec
from paceline.preflight import is_installed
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
    def accumulate(self, pack: Pack) -> Pass:
        """Adds the gradient of the pack's summed loss. Never syncs ranks."""

    def logprobs(self, pack: Pack) -> Floats:
        """Of the pack's targets. Leaves the gradient alone."""

    def step(self, divisor: int, lr: float | None = None) -> float:
        """Reduces the gradient, divides it by `divisor`, which counts all ranks, clips and updates.

        Returns its norm. If that is not finite, weights and optimizer stay as they were.
        """

    def weights(self) -> Weights:
        """What engines run: Transformers names, in the model's dtype, in a fixed order."""

    def state(self) -> Weights:
        """Master weights and optimizer state, in Transformers names. Any learner loads it."""

    def load_state(self, read: Read) -> None: ...


def make_learner(config: Config, spec: ModelSpec, device: torch.device) -> Learner:
    name, reason = _choose(config, spec, device)
    log.info("Learner: %s, as %s", name, reason)
    if name == "megatron":
        from trainer_svc.learners.megatron import MegatronLearner

        return MegatronLearner(config, spec, device)
    from trainer_svc.learners.transformers import TransformersLearner

    return TransformersLearner(config, spec, device)


def _choose(config: Config, spec: ModelSpec, device: torch.device) -> tuple[str, str]:
    lacking = why_unsupported(spec.config)
    if not any(spec.folder.glob("*.safetensors")):
        lacking = lacking or "weights that are not safetensors"
    lacking = "LoRA" if config.lora.rank else lacking
    if config.trainer.backend == "megatron" and lacking:
        raise PacelineError(
            f"the Megatron learner does not support {lacking}: use trainer.backend=transformers"
        )
    if config.trainer.backend != "auto":
        return config.trainer.backend, "configured"
    if device.type != "cuda":
        return "transformers", "there is no GPU"
    if not is_installed("megatron"):
        return "transformers", "Megatron-Core is not installed"
    if lacking:
        return "transformers", f"the Megatron learner does not support {lacking}"
    return "megatron", "it is installed and there is a GPU"
