"""A Sharded with thousands of boxes."""

import random

import pytest
import torch

import torchcairn as tc
from helpers import assert_same, data_files, flip_data_bit
from ranks import bytes_read

WHOLE = torch.arange(600 * 900, dtype=torch.int32).view(600, 900)


def in_strips(axis, width, *, empty=False):
    starts = list(range(0, WHOLE.shape[axis], width))
    random.Random(width).shuffle(starts)
    boxes = [(slice(None),) * axis + (slice(start, start + width),) for start in starts]
    local = torch.cat([WHOLE[box] for box in boxes], axis)
    return tc.Sharded(torch.zeros_like(local) if empty else local, WHOLE.shape, boxes)


@pytest.mark.parametrize("saved", [(0, 600), (0, 1), (0, 7), (1, 11)])
@pytest.mark.parametrize("wanted", [(0, 1), (0, 3), (1, 1), (1, 13)])
def test_each_box_gets_its_elements_from_few_reads(path, saved, wanted):
    tc.save(path, in_strips(*saved))
    live, before = in_strips(*wanted, empty=True), bytes_read()
    tc.restore(path, live)
    assert bytes_read() - before < 4 * data_files(path)[0].stat().st_size
    assert_same(live.local, in_strips(*wanted).local)


def test_a_chunk_that_boxes_share_is_checked(path):
    tc.save(path, WHOLE)
    flip_data_bit(path)
    with pytest.raises(tc.CorruptionError, match="fails its checksum"):
        tc.restore(path, in_strips(0, 1))
