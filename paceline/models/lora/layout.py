"""Names a run's adapters and gives their shapes, alike for every learner and engine."""

import itertools
import json
from dataclasses import astuple, dataclass
from typing import Self

from paceline.models.weights import Weights

A, B = ".lora_A.default.weight", ".lora_B.default.weight"
"""The names of an adapter's two factors end as they do in a peft model."""
ONLY_BY_NAME = ".kv_b_proj", ".gate", ".router", ".router.proj"
"""These endings name latent attention's expansion and routers. Other back ends than Transformers'
bypass such layers, and an adapter on the first keeps an engine from caching latents."""
OF_EXPERTS = "_adapter"
"""Stacked experts are a tensor and no layer, so their adapter has the tensor's name and this."""


@dataclass(frozen=True)
class Target:
    """Describes a frozen weight that gets an adapter."""

    weight: str
    """The weight's name in Transformers."""
    inputs: int
    outputs: int
    is_transposed: bool = False
    """Whether it is stored as [inputs, outputs]."""
    experts: int = 0
    """If it stacks experts, their number. Each has an adapter of its own."""

    @property
    def layer(self) -> str:
        """The name of the module that holds the adapter."""
        return self.weight + OF_EXPERTS if self.experts else self.weight.removesuffix(".weight")


@dataclass(frozen=True)
class AdapterLayout:
    """Describes adapters, each of which adds `scale * B @ A` to its target."""

    rank: int
    scale: float
    targets: list[Target]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each factor: [rank, inputs] or [outputs, rank], after any experts."""
        shapes: dict[str, tuple[int, ...]] = {}
        for target in self.targets:
            stack = [target.experts] if target.experts else []
            shapes[target.layer + A] = *stack, self.rank, target.inputs
            shapes[target.layer + B] = *stack, target.outputs, self.rank
        return shapes

    @property
    def has_experts(self) -> bool:
        return any(target.experts for target in self.targets)

    @property
    def needs_transformers(self) -> str | None:
        """Names a layer whose adapter only the Transformers learner and embedded engine apply."""
        return next((one.layer for one in self.targets if one.layer.endswith(ONLY_BY_NAME)), None)

    def to_json(self) -> str:
        return json.dumps(astuple(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        rank, scale, targets = json.loads(text)
        return cls(rank, scale, [Target(*fields) for fields in targets])

    def with_scale_in_b(self, adapters: Weights) -> Weights:
        """Yields factors whose product needs no scale, which saves an engine a kernel a layer."""
        for name, tensor in adapters:
            yield name, tensor * self.scale if name.endswith(B) else tensor


def is_adapter(name: str) -> bool:
    return name.endswith((A, B))


def are_adapters(weights: Weights) -> tuple[bool, Weights]:
    """Tells a refit of adapters from one of a model. Returns the weights too, as it reads one."""
    rest = iter(weights)
    first = list(itertools.islice(rest, 1))
    return any(is_adapter(name) for name, _ in first), itertools.chain(first, rest)
