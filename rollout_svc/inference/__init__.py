"""Using a model, with any engine. docs/inference.md describes these names."""

from rollout_svc.inference.generator import Output, Sampling
from rollout_svc.inference.model import AsyncModel, Model

__all__ = ["AsyncModel", "Model", "Output", "Sampling"]
