"""Says which models Megatron can run, and in which layouts. It needs no Megatron."""

from paceline.config.parallel import ParallelConfig
from paceline.config.rollout import RolloutConfig
from paceline.errors import PacelineError
from paceline.models.megatron.weight_map import stage_layers
from paceline.models.probe import probe
from paceline.models.spec import ModelSpec


def megatron_lacks(spec: ModelSpec) -> str | None:
    """Names what keeps Megatron from running this model, if anything."""
    if (lacking := spec.family.megatron_lacks(spec.config)) or spec.family.megatron_weights:
        return lacking
    failure = probe(spec).failure
    return failure and f"this {spec.config.model_type} model, as {failure}"


def check_shards(spec: ModelSpec, section: str, parallel: ParallelConfig) -> None:
    """Raises if the model cannot be split in this way."""
    added = getattr(getattr(spec.config, "vision_config", None), "deepstack_visual_indexes", ())
    if spec.vision and len(stage_layers(spec.dims.layers, parallel.pipeline)[0]) < len(added):
        raise PacelineError(
            f"images enter the first {len(added)} layers, which must be on the first stage: lower "
            f"{section}.pipeline_parallel"
        )
    for name in spec.family.tensor_parallel_sizes:
        if (size := getattr(spec.config.get_text_config(), name)) % parallel.tensor:
            raise PacelineError(
                f"{section}.tensor_parallel ({parallel.tensor}) does not divide the model's "
                f"{name} ({size})"
            )


def check_engine(spec: ModelSpec, rollout: RolloutConfig) -> None:
    """Raises unless Megatron's engine can run this model with these settings."""
    lacking = megatron_lacks(spec)
    if spec.dims.latent and rollout.batching == "dynamic":
        lacking = lacking or "latent attention under dynamic batching"
    if lacking:
        raise PacelineError(
            f"Megatron's engine does not support {lacking}: use rollout.engine=vllm or transformers"
        )
    check_shards(spec, "rollout", rollout.parallel)
