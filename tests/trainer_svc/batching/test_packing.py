import numpy as np

from tests.support.groups import micro_batches, uneven_groups
from trainer_svc.batching.packing import MicroBatch


def test_a_micro_batch_survives_the_wire():
    (sent,) = micro_batches(uneven_groups())
    sent.start_logprobs = sent.sampler_logprobs() - 1
    got = MicroBatch.from_wire(sent.to_wire())
    assert (got.advantages, got.size, got.weight) == (sent.advantages, sent.size, 1)
    assert np.array_equal(got.tree.inputs, sent.tree.inputs)
    assert np.array_equal(got.start_logprobs, sent.start_logprobs)
    blank = MicroBatch.from_wire(MicroBatch.blank().to_wire())
    assert blank.weight == 0 and blank.start_logprobs is None
