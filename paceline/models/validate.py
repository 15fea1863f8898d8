"""Checks that a run's settings fit its model. Imports no torch."""

from typing import Any

from paceline.config import Config
from paceline.config.base import refuse_if
from paceline.config.parallel import ParallelConfig
from paceline.config.rollout import RolloutConfig
from paceline.errors import PacelineError
from paceline.models.dims import ModelDims
from paceline.models.memory import GIB, SPARE_KV_TOKENS

DEFAULT_PROMPT_ROOM = 8192
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "context_length",
    "model_max_length",
)
"""Transformers reads any of these as a model's context length."""
_MAX_EXPERTS_BYTES = 96 << 20  # A group's must fit into one message.


def check_fit(config: Config, model_config: dict[str, object]) -> None:
    """Checks from config.json alone. Each service checks its side again, with the model loaded."""
    dims, length = ModelDims.of(model_config), longest(config, model_config)
    check_trainer(config, dims, length)
    check_replica(config.rollout, dims, length, 4 if config.model.dtype == "float32" else 2)


def check_trainer(config: Config, dims: ModelDims, length: int) -> None:
    """Raises if the trainer's settings do not fit the model, or sequences of `length`."""
    held_out = (view.eval.samples for view in config.by_environment().values())
    trainer, samples = config.trainer, max(config.grpo.group_size, *held_out)
    replayed = samples * length * dims.replayed_bytes
    refuse_if(_indivisible("trainer", trainer.parallel, dims, True) | {
        "trainer.router_replay needs a model with experts":
            trainer.router_replay and not dims.replayed_bytes,
        f"under trainer.router_replay a group could report {replayed >> 20} MiB of experts, over "
        f"the limit of {_MAX_EXPERTS_BYTES >> 20}: lower model.max_length or grpo.group_size":
            trainer.router_replay and replayed > _MAX_EXPERTS_BYTES,
    }, PacelineError)  # fmt: skip


def check_replica(rollout: RolloutConfig, dims: ModelDims, length: int, value_size: int) -> None:
    """Raises if a replica's settings do not fit. `value_size` is the bytes of a cached number."""
    per_token = value_size * dims.kv_values(rollout.parallel)
    cached = int((rollout.kv_cache_gib or 0) * GIB / max(per_token, 1))
    needed, tokens = per_token * (length + SPARE_KV_TOKENS) / GIB, rollout.max_batch_tokens or 0
    running = rollout.max_running or 0
    refuse_if(_indivisible("rollout", rollout.parallel, dims, rollout.needs_megatron) | {
        f"rollout.kv_cache_gib cannot hold one sequence of {length} tokens, which takes "
        f"{needed:.3g}: raise it, or lower model.max_length":
            rollout.kv_cache_gib and rollout.kv_cache_gib < needed,
        f"Megatron reads a sequence in one step, so rollout.max_batch_tokens must be {length} or "
        "more, or model.max_length lower": rollout.needs_megatron and 0 < tokens < length,
        "rollout.max_batch_tokens must allow a token for each of rollout.max_running":
            0 < tokens < running,
        f"rollout.max_batch_tokens could never apply: rollout.kv_cache_gib holds {cached} tokens":
            0 < cached < tokens,
        f"rollout.max_batch_tokens could never apply: {running} sequences of {length} hold fewer":
            0 < running * length < tokens,
    }, PacelineError)  # fmt: skip


def _indivisible(
    section: str, parallel: ParallelConfig, dims: ModelDims, is_megatron: bool
) -> dict[str, bool]:
    # vLLM repeats KV heads where there are too few. Pipeline stages may be uneven.
    repeats_heads = not is_megatron and parallel.tensor % max(dims.kv_heads, 1) == 0
    counts = [
        ("tensor", dims.heads, "attention heads"),
        ("tensor", 0 if repeats_heads else dims.kv_heads, "KV heads"),
        ("tensor", 0 if is_megatron and dims.experts else dims.ffn, "MLP units"),
        ("context", dims.heads // parallel.tensor, "attention heads on a tensor-parallel rank"),
        ("pipeline", 0 if parallel.pipeline <= dims.layers else dims.layers, "layers"),
        ("expert", dims.experts, "experts"),
    ]
    problems = {}
    for axis, count, what in counts:
        size = getattr(parallel, axis)
        text = f"{section}.{axis}_parallel ({size}) does not divide the model's {count} {what}"
        problems[text] = count % size > 0
    lacks_experts = parallel.expert > 1 and not dims.experts
    return problems | {f"{section}.expert_parallel needs a model with experts": lacks_experts}


def rope_switch(text_config: dict[str, Any]) -> int | None:
    """Returns the length past which LongRoPE changes the frequencies of all tokens, if it is used.

    Past it a token's logprob depends on later tokens, so no sampler can agree with the learner.
    """
    rope = text_config.get("rope_parameters") or text_config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    return (rope | text_config).get("original_max_position_embeddings")


def longest(config: Config, model_config: dict[str, object]) -> int:
    """Returns what `model.max_length` will be, before the model is loaded."""
    text = model_config.get("text_config")
    text = text if isinstance(text, dict) else model_config
    limit = next((text[key] for key in _CONTEXT_KEYS if key in text), None)
    default = config.longest_completion + DEFAULT_PROMPT_ROOM
    default = min(default, rope_switch(text) or default)
    return config.model.max_length or (min(limit, default) if isinstance(limit, int) else default)
