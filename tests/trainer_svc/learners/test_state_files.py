"""Blocks that were cut in one way are read back in any other."""

import itertools

import pytest
import torch

from paceline.errors import PacelineError
from paceline.models.blocks import Block
from trainer_svc.learners.state_files import STEM, StateFiles, key_of, write_files

WHOLE = torch.arange(3 * 4 * 5.0).view(3, 4, 5)


def cut(tensor, *bounds):
    spans = itertools.starmap(slice, itertools.pairwise(bounds))
    return [block for span in spans for block in Block.whole("w", tensor).stored_in(span)]


def stored(folder, blocks):
    write_files(folder, STEM, ((key_of(one), one.values.clone()) for one in blocks))
    return StateFiles(folder)


def test_the_blocks_of_a_span_hold_exactly_its_values():
    columns = Block.whole("w", WHOLE).narrow(2, 1, 3)
    for low, high in itertools.combinations(range(0, 61, 3), 2):
        blocks = list(columns.stored_in(slice(low, high)))
        assert all(torch.equal(WHOLE[one.where], one.values) for one in blocks)
        found = [value for one in blocks for value in one.values.flatten().tolist()]
        assert found == [value for value in range(low, high) if 1 <= value % 5 < 4]


@pytest.mark.parametrize("bounds", [(0, 60), (0, 7, 9, 43, 60)])
def test_any_blocks_are_filled_from_any_others(tmp_path, bounds):
    files, found = stored(tmp_path, cut(WHOLE, *bounds)), torch.zeros_like(WHOLE)
    for block in cut(found, 0, 22, 41, 60):
        files.fill(block)
    assert torch.equal(found, WHOLE) and torch.equal(files.read("w"), WHOLE)


def test_a_gap_another_shape_and_another_name_are_refused(tmp_path):
    files = stored(tmp_path, cut(WHOLE, 0, 7) + cut(WHOLE, 8, 60))
    with pytest.raises(PacelineError, match="lacks a part of w"):
        files.read("w")
    with pytest.raises(PacelineError, match="w in another shape"):
        files.fill(Block.whole("w", torch.zeros(1, 1, 5)))
    with pytest.raises(PacelineError, match="lack v"):
        files.read("v")
