"""The Python interface to a model, with any engine. docs/inference.md describes these names."""

from rollout_svc.inference.generator import Output
from rollout_svc.inference.model import AsyncModel, Model, Sampling

__all__ = ["AsyncModel", "Model", "Output", "Sampling"]
