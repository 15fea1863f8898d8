import dataclasses

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.images import Image
from paceline.kernels.varlen_attention import AttentionMetadata, gather
from tests.support.groups import completion, group, micro_batches
from tests.support.models import DEVICE

ids = st.lists(st.sampled_from([1, 2, 256, 257]), min_size=1, max_size=4)


def test_a_pack_holds_each_prompt_once_and_no_last_token():
    (micro_batch,) = micro_batches(
        [group([1, 7], [completion([5, 6, 2]), completion([2]), completion([8, 9])])]
    )
    assert micro_batch.tree.inputs.tolist() == [1, 7, 5, 6, 8]
    assert micro_batch.targets().tolist() == [5, 6, 2, 2, 8, 9]
    assert micro_batch.tree.logit_indices.tolist() == [1, 2, 3, 1, 1, 4]


@given(st.lists(st.tuples(ids, st.lists(ids, min_size=1, max_size=4)), min_size=1, max_size=4))
def test_each_beginning_is_read_once_and_each_target_sees_its_own(rows):
    (micro_batch,) = micro_batches([group(prompt, [*map(completion, own)]) for prompt, own in rows])
    contexts = [tuple(p + c[:n]) for p, own in rows for c in own for n in range(len(c))]
    inputs, layout = (
        micro_batch.tree.inputs,
        AttentionMetadata.of(micro_batch.tree.paths, torch.device("cpu")),
    )
    segments = zip(layout.key_index.split(layout.key_lengths), layout.query_lengths, strict=True)
    seen = [
        tuple(inputs[keys[: len(keys) - left].numpy()])
        for keys, count in segments
        for left in reversed(range(count))
    ]
    assert sorted(seen) == sorted({c[: n + 1] for c in contexts for n in range(len(c))})
    assert [seen[place] for place in micro_batch.tree.logit_indices] == contexts
    assert [(len(s) - 1, s[-1]) for s in seen] == [*zip(layout.positions, inputs, strict=True)]
    assert len(inputs) <= micro_batch.size


def test_equal_tokens_with_other_images_are_not_shared():
    def pictured(shade):
        one = group([1, 7], [completion([5, 2]), completion([5, 2])])
        prompt = dataclasses.replace(one.prompt, images=(Image.raw(1, 1, bytes([shade] * 3)),))
        return dataclasses.replace(one, prompt=prompt)

    (micro_batch,) = micro_batches([pictured(0), group([1, 7], [completion([6, 2])]), pictured(9)])
    assert micro_batch.tree.inputs.tolist() == [1, 7, 6, *[1, 7, 5, 5] * 2]


def test_equal_tokens_keep_the_experts_that_their_own_sampler_chose():
    def routed(*experts):
        return dataclasses.replace(completion([5, 2]), experts=bytes(experts))

    (micro_batch,) = micro_batches(
        [group([1], [routed(0, 1), routed(0, 2)]), group([1], [routed(3, 4)])]
    )
    assert micro_batch.tree.inputs.tolist() == [1, 5, 5, 1, 5]
    assert micro_batch.tree.experts().tolist() == [[0], [1], [2], [3], [4]]


def test_the_gradients_of_a_much_shared_row_add_up_in_bfloat16():
    row = torch.ones(1, 8, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    gather(row, torch.tensor(np.zeros(1024, int), device=DEVICE)).sum().backward()
    assert row.grad.unique().tolist() == [1024]
