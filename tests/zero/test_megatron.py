"""Megatron's distributed checkpoints are those of DCP."""

import sys
from unittest import mock

import torch
import torch._inductor.compile_fx  # It has to find no Triton.

import torchcairn as tc
from ranks import run_ranks

WHOLE = torch.arange(48.0).view(2, 4, 6)


def save(rank, folder):
    triton = mock.MagicMock(__version__="3.0.0")
    with mock.patch.dict(sys.modules, {"triton": triton, "triton.language": triton}):
        from megatron.core import dist_checkpointing  # noqa: PLC0415 - It needs Triton to import.

        layers = [
            dist_checkpointing.ShardedTensor.from_rank_offsets(
                "layers.weight",
                WHOLE[layer].chunk(2, 1)[rank].clone(),
                (0, layer, 2),
                (2, rank, 2),
                prepend_axis_num=1,
            )
            for layer in range(2)
        ]
        dist_checkpointing.save({"layers": layers, "iteration": 7}, str(folder))


def test_its_tensors_are_read_whole_or_in_other_shards(tmp_path):
    run_ranks(2, save, tmp_path)
    tc.verify(tmp_path)
    with tc.open(tmp_path) as reader:
        assert torch.equal(reader["layers.weight"][...], WHOLE)
    rows = tc.Sharded(torch.zeros(2, 2, 6), WHOLE.shape, [(slice(None), slice(2, 4))])
    tc.restore(tmp_path, {"layers.weight": rows}, select="layers.weight")
    assert torch.equal(rows.local, WHOLE[:, 2:])
