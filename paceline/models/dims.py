"""Reads a model's sizes from its config.json alone. Imports no torch."""

import re
from dataclasses import dataclass
from typing import Any, Self

from paceline.config.parallel import ParallelConfig

_RECURRENT, _DENSE, _SPARSE = "linear_attention|mamba2?|conv|M", "mlp|-", "moe|E"
"""Patterns for the kinds of layer. A layer of the last two kinds is an MLP and nothing else."""


@dataclass(frozen=True)
class ModelDims:
    """A model's sizes. Parameters are exact for Llama and Qwen, and near enough for the others."""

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
    kv_layers: int
    """The layers that cache something for each token."""
    latent: int
    """The numbers that latent attention caches for a token in a layer, or 0 without it."""
    expert_parameters: int
    dense_parameters: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """Reads a config.json. A size that it does not give is 0."""
        size = _Sizes(config | (config.get("text_config") or {}))
        is_tied, vocabulary = bool(size.config.get("tie_word_embeddings")), size("vocab_size")
        attending, recurrent = size.mixer_layers()
        dense, sparse = size.mlp_layers()
        mlp = size.hidden * (2 if size.config.get("mlp_hidden_act") == "relu2" else 3)
        return cls(
            layers=size.layers,
            hidden=size.hidden,
            heads=size.heads,
            kv_heads=size.kv_heads,
            head_size=size.head_size,
            ffn=size.ffn,
            vocabulary=vocabulary,
            is_tied=is_tied,
            experts=size.experts,
            num_experts_per_tok=size.top_k,
            kv_layers=attending - size("num_kv_shared_layers"),
            latent=size.latent,
            expert_parameters=sparse * size.experts * mlp * size.ffn,
            dense_parameters=attending * size.attention_parameters()
            + recurrent * size.recurrent_parameters()
            + dense * mlp * size.dense_ffn
            + sparse * (mlp * size.shared_ffn() + size.experts * size.hidden)
            + (1 if is_tied else 2) * vocabulary * size.hidden,
        )

    @property
    def parameters(self) -> int:
        return self.dense_parameters + self.expert_parameters

    @property
    def expert_id_bytes(self) -> int:
        """The size of an expert's id under router replay, which is little-endian."""
        return 1 if self.experts <= 256 else 2

    @property
    def replayed_bytes(self) -> int:
        """The bytes that name one token's experts in all layers."""
        return self.layers * self.num_experts_per_tok * self.expert_id_bytes

    def kv_values(self, parallel: ParallelConfig) -> int:
        """Returns how many numbers one GPU's KV cache holds for a token."""
        layers = -(-self.kv_layers // parallel.pipeline)
        return layers * (self.latent or 2 * -(-self.kv_heads // parallel.tensor) * self.head_size)


class _Sizes:
    """Knows the many names that configs have for each size."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        lists = map(config.get, ("layer_types", "layers_block_type", "hybrid_override_pattern"))
        self._kinds = next(filter(None, lists), ())
        self.layers = self("num_hidden_layers", "n_layer") or len(self._kinds)
        self.hidden, self.heads = (
            self("hidden_size", "n_embd"),
            self("num_attention_heads", "n_head"),
        )
        self.kv_heads = self("num_key_value_heads") or self.heads
        self.latent = self("kv_lora_rank") and self("kv_lora_rank") + self("qk_rope_head_dim")
        two_parts = self.latent and self("qk_nope_head_dim") + self("qk_rope_head_dim")
        self.head_size = two_parts or self("head_dim") or self.hidden // (self.heads or 1)
        self.experts = self(
            "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
        )
        top_k = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"
        self.top_k = self.experts and self(*top_k)
        self.dense_ffn = self("intermediate_size") or 4 * self.hidden
        expert_ffn = self.experts and self("moe_intermediate_size", "expert_ffn_hidden_size")
        self.ffn = expert_ffn or self.dense_ffn

    def __call__(self, *names: str) -> int:
        return next((v for v in map(self.config.get, names) if v and isinstance(v, int)), 0)

    def mixer_layers(self) -> tuple[int, int]:
        """Counts the layers that attend, and those with a recurrent state instead."""
        if self._kinds:
            recurrent = self._count(_RECURRENT)
            return self.layers - recurrent - self._count(_DENSE, _SPARSE), recurrent
        listed = self.config.get("attn_layer_indices") or self.config.get("full_attn_idxs") or ()
        period = self("attn_layer_period", "full_attention_interval") or 1
        attending = (len(listed) or self.layers // period) if self.heads else 0
        return attending, self.layers - attending

    def mlp_layers(self) -> tuple[int, int]:
        """Counts the layers with a plain MLP, and those with experts."""
        if self._count(_DENSE, _SPARSE):
            return self._count(_DENSE), self._count(_SPARSE)
        if kinds := self.config.get("mlp_layer_types"):
            sparse = self.layers - kinds.count("dense")
        else:
            first = self("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
            period = self("decoder_sparse_step", "expert_layer_period", "interleave_moe_layer_step")
            skipped = len(self.config.get("mlp_only_layers") or ())
            sparse = max(0, (self.layers - first) // (period or 1) - skipped)
        return (self.layers - sparse, sparse) if self.experts else (self.layers, 0)

    def shared_ffn(self) -> int:
        """Returns the width of the MLP that every token passes, beside its experts."""
        names = "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"
        count = self("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
        whole = self.dense_ffn * self("enable_moe_block")
        return self(*names, "shared_intermediate_size") or count * self.ffn or whole

    def attention_parameters(self) -> int:
        if not self.latent:
            return 2 * self.hidden * (self.heads + self.kv_heads) * self.head_size
        rank, queries = self("q_lora_rank"), self.heads * self.head_size
        values, keys = self.heads * self("v_head_dim"), self.heads * self("qk_nope_head_dim")
        of_queries = rank * (self.hidden + queries) or self.hidden * queries
        return of_queries + self.hidden * (self.latent + values) + self.latent * (keys + values)

    def recurrent_parameters(self) -> int:
        keys = self("linear_num_key_heads") * self("linear_key_head_dim")
        values = self("linear_num_value_heads") * self("linear_value_head_dim")
        values = values or self("mamba_num_heads") * self("mamba_head_dim")
        return self.hidden * (2 * keys + 3 * (values or (self("mamba_expand") or 1) * self.hidden))

    def _count(self, *patterns: str) -> int:
        return sum(bool(re.fullmatch("|".join(patterns), str(kind))) for kind in self._kinds)
