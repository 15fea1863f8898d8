"""The loader that a refit takes into Megatron."""

import pytest
import torch.distributed as dist

from paceline.errors import PacelineError
from paceline.models.hf import named_weights
from paceline.models.saving import host_copy
from tests.support.models import DEVICE, ON_MEGATRON, configure, random_model
from tests.support.steps import distance


@pytest.mark.slow
@pytest.mark.parametrize("kind", ON_MEGATRON)
def test_a_refit_is_gathered_back_exactly_and_must_be_whole(models, kind):
    from paceline.models.megatron.build import build_model
    from paceline.models.megatron.loader import WeightLoader

    config, spec = configure(models(kind))
    model = build_model(spec, DEVICE, config.rollout.parallel)
    loader, weights = WeightLoader(model, spec), host_copy(named_weights(random_model(kind, 1)))
    loader.load(weights.items())
    assert distance(host_copy(loader.weights()), weights) == 0
    del weights["model.norm.weight"]
    with pytest.raises(PacelineError, match=r"Megatron got no weights for model\.norm\.weight"):
        loader.load(weights.items())


def rank_after_a_new_default_group(folder):
    from megatron.core import parallel_state

    from paceline.models.megatron.build import build_model

    config, spec = configure(folder)
    build_model(spec, DEVICE, config.rollout.parallel)
    dist.destroy_process_group()  # As vLLM does, when it fails to start.
    build_model(spec, DEVICE, config.rollout.parallel)
    return dist.get_process_group_ranks(parallel_state.get_tensor_model_parallel_group())


@pytest.mark.slow
def test_megatrons_groups_are_made_anew_once_the_default_one_was_destroyed(project, models):
    assert project.call(rank_after_a_new_default_group, models()) == [0]
