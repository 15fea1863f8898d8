"""Whether a run's settings fit its model. Imports no torch."""

from paceline.config import Config
from paceline.config.base import refuse_if
from paceline.config.rollout import RolloutConfig
from paceline.config.trainer import TrainerConfig
from paceline.errors import PacelineError
from paceline.models.dims import ModelDims
from paceline.models.memory import GIB, SPARE_KV_TOKENS

DEFAULT_PROMPT_ROOM = 8192
_MAX_EXPERTS_BYTES = 96 << 20  # A group's must fit into one message.


def check_fit(config: Config, model_config: dict[str, object]) -> None:
    """From config.json alone. Each service checks its own side again, with the model loaded."""
    shape, length = ModelDims.of(model_config), longest(config, model_config)
    check_trainer(config, shape, length)
    check_replica(config.rollout, shape, length, 4 if config.model.dtype == "float32" else 2)


def check_trainer(config: Config, shape: ModelDims, length: int) -> None:
    """`length` is that of the longest sequence."""
    trainer, samples = config.trainer, max(config.grpo.group_size, config.eval.samples)
    replayed = samples * length * shape.layers * shape.num_experts_per_tok
    refuse_if(_indivisible("trainer", trainer, shape, True) | {
        "trainer.router_replay needs a model with experts, and 256 at most":
            trainer.router_replay and not 0 < shape.experts <= 256,
        f"under trainer.router_replay a group could report {replayed >> 20} MiB of experts, over "
        f"the limit of {_MAX_EXPERTS_BYTES >> 20}: lower model.max_length or grpo.group_size":
            trainer.router_replay and replayed > _MAX_EXPERTS_BYTES,
    }, PacelineError)  # fmt: skip


def check_replica(rollout: RolloutConfig, shape: ModelDims, length: int, value_size: int) -> None:
    """`value_size` is the bytes of one number in the cache."""
    per_token = value_size * shape.kv_values(rollout.tensor_parallel, rollout.pipeline_parallel)
    cached = int((rollout.kv_cache_gib or 0) * GIB / max(per_token, 1))
    needed, tokens = per_token * (length + SPARE_KV_TOKENS) / GIB, rollout.max_batch_tokens or 0
    running = rollout.max_running or 0
    refuse_if(_indivisible("rollout", rollout, shape, rollout.needs_megatron) | {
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
    section: str, settings: TrainerConfig | RolloutConfig, shape: ModelDims, is_megatron: bool
) -> dict[str, bool]:
    tensor, pipeline = settings.tensor_parallel, settings.pipeline_parallel
    # vLLM repeats KV heads where there are too few, and takes uneven stages.
    repeats_heads = not is_megatron and tensor % max(shape.kv_heads, 1) == 0
    counts = [
        ("tensor_parallel", shape.heads, "attention heads"),
        ("tensor_parallel", 0 if repeats_heads else shape.kv_heads, "KV heads"),
        ("tensor_parallel", 0 if is_megatron and shape.experts else shape.ffn, "MLP units"),
        (
            "pipeline_parallel",
            shape.layers if is_megatron or pipeline > shape.layers else 0,
            "layers",
        ),
        ("expert_parallel", shape.experts, "experts"),
    ]
    return {
        f"{section}.{key} ({getattr(settings, key)}) does not divide the model's {count} {what}":
            count % getattr(settings, key) > 0
        for key, count, what in counts
    } | {
        f"{section}.expert_parallel needs a model with experts":
            settings.expert_parallel > 1 and not shape.experts
    }  # fmt: skip


def longest(config: Config, model_config: dict[str, object]) -> int:
    """`model.max_length`, before the model is loaded."""
    text = model_config.get("text_config")
    limit = (text if isinstance(text, dict) else model_config).get("max_position_embeddings")
    default = config.sampling.max_new_tokens + DEFAULT_PROMPT_ROOM
    return config.model.max_length or (min(limit, default) if isinstance(limit, int) else default)
