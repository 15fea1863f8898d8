"""Reads a model's sizes from its config.json alone. Imports no torch."""

from dataclasses import dataclass
from typing import Any, Self

from paceline.config.parallel import ParallelConfig


@dataclass(frozen=True)
class ModelDims:
    """A model's sizes. They are exact for Llama and Qwen, and near enough for other decoders."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    """The width of a layer's MLP, or of one expert."""
    vocabulary: int
    is_tied: bool
    experts: int
    num_experts_per_tok: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """Reads a config.json. A size that it does not give is 0."""
        config = config | (config.get("text_config") or {})

        def size(*names: str) -> int:
            return next((v for v in map(config.get, names) if v and isinstance(v, int)), 0)

        hidden, heads = size("hidden_size", "n_embd"), size("num_attention_heads", "n_head")
        return cls(
            layers=size("num_hidden_layers", "n_layer"),
            hidden=hidden,
            heads=heads,
            kv_heads=size("num_key_value_heads") or heads,
            head_size=size("head_dim") or hidden // (heads or 1),
            ffn=size("moe_intermediate_size", "intermediate_size") or 4 * hidden,
            vocabulary=size("vocab_size"),
            is_tied=bool(config.get("tie_word_embeddings")),
            experts=size("num_experts", "num_local_experts"),
            num_experts_per_tok=size("num_experts_per_tok"),
        )

    @property
    def expert_parameters(self) -> int:
        return self.layers * self.experts * 3 * self.hidden * self.ffn

    @property
    def dense_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        layer = self.hidden * (attention + (self.experts or 3 * self.ffn))
        return self.layers * layer + (1 if self.is_tied else 2) * self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        return self.dense_parameters + self.expert_parameters

    def kv_values(self, parallel: ParallelConfig) -> int:
        """Returns how many numbers one GPU's KV cache holds for a token."""
        layers, heads = -(-self.layers // parallel.pipeline), -(-self.kv_heads // parallel.tensor)
        return 2 * layers * heads * self.head_size
