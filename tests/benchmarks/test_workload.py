"""The count of operations behind the roofline and MFU."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import workload
from paceline.models.dims import ModelDims
from tests.support.models import random_model


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_operations_are_those_of_the_models_linear_layers(is_tied):
    model = random_model("llama", tie_word_embeddings=is_tied)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(5)[None])
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert workload.operations(5, 0, ModelDims.of(model.config.to_dict())) == counted
