"""The benchmarks' models, and the count of operations behind the roofline and MFU."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import suite, workload
from paceline.models.dims import ModelDims
from tests.support.models import random_model


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_operations_are_those_of_the_models_linear_layers(is_tied):
    model = random_model("llama", tie_word_embeddings=is_tied)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(5)[None])
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert workload.operations(5, 0, ModelDims.of(model.config.to_dict())) == counted


@pytest.mark.slow
def test_vllm_knows_every_model_of_the_suite():
    from vllm import ModelRegistry

    classes = {type(workload.random_model(config)).__name__ for config in suite.MODELS.values()}
    assert classes <= set(ModelRegistry.get_supported_archs())
