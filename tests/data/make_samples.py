"""Writes the sample checkpoints beside this file, each with its own library.

    python make_samples.py {tensorflow,transformers,torch,pickled} DIRECTORY

`./dev test-interop` makes an environment for each library, and tests fresh samples too.
"""

import argparse
import collections
import contextlib
import datetime
import tempfile
from pathlib import Path

import numpy as np

TF_DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def tensorflow_objects(tf, out):
    model = tf.Module()
    model.layers = [tf.Module(), tf.Module()]
    model.layers[0].kernel = tf.Variable(counting(2, 3))
    model.layers[1].kernel = model.layers[0].kernel
    model.layers[1].bias = tf.Variable([1.0, 2.0])
    model.unused = tf.Module()
    model.odd = {"a.b/c": tf.Variable(7, dtype=tf.int64)}
    optimizer = tf.compat.v1.train.MomentumOptimizer(0.0, 0.5)
    optimizer.apply_gradients([(tf.constant([3.0, 4.0]), model.layers[1].bias)])
    checkpoint = tf.train.Checkpoint(
        model=model,
        optimizer=optimizer,
        title=tf.Variable("résumé"),
        words=tf.Variable([["ab", ""], ["c", "d"]]),
        empty=tf.Variable(tf.zeros([0, 3])),
        dtypes={name: tf.Variable(tf.cast([0, 1, 2], getattr(tf, name))) for name in TF_DTYPES},
    )
    checkpoint.save(str(out / "tf_objects/ckpt"))

    module = tf.Module()
    module.weight = tf.Variable(counting(3, 2))
    tf.saved_model.save(module, str(out / "tf_saved_model"))
    (out / "tf_saved_model/assets").rmdir()


def tensorflow_slices(tf, out):
    """Name-based, in two shards, with slices whose keys take one, two and three bytes a number."""
    grid, long = counting(4, 6), (counting(8300) % 251).astype(np.uint8)
    shards = [
        [
            ("dense/kernel", "4 6 0,2:-", grid[:2]),
            ("long", "8300 0,64", long[:64]),
            ("long", "8300 64,8136", long[64:8200]),
            ("global_step", "", np.int64(12)),
        ],
        [
            ("dense/kernel", "4 6 2,2:0,4", grid[2:, :4]),
            ("dense/kernel", "4 6 2,2:4,2", grid[2:, 4:]),
            ("long", "8300 8200,100", long[8200:]),
            ("dense/kernel/Adam", "", -grid),
            ("optional", "", tf.raw_ops.OptionalFromValue(components=[tf.constant(1)])),
        ],
    ]
    (out / "tf_slices").mkdir()
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        prefixes = [f"{scratch}/{i}" for i in range(len(shards))]
        for prefix, entries in zip(prefixes, shards, strict=True):
            names, slices, tensors = map(list, zip(*entries, strict=True))
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=tensors
            )
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=prefixes,
            destination_prefix=str(out / "tf_slices/model"),
            delete_old_dirs=False,
        )


def with_tensorflow(out):
    import tensorflow as tf  # noqa: PLC0415

    tensorflow_objects(tf, out)
    tensorflow_slices(tf, out)


def with_transformers(out):
    import torch  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(out / "gpt2", max_shard_size=700)


def save_distributed(rank, out, rendezvous):
    import torch  # noqa: PLC0415
    import torch.distributed as dist  # noqa: PLC0415
    import torch.distributed.checkpoint as dcp  # noqa: PLC0415
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor  # noqa: PLC0415

    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=3)
    mesh = dist.init_device_mesh("cpu", (3,))

    def placed(placement, *shape):
        return distribute_tensor(torch.from_numpy(counting(*shape)), mesh, [placement])

    model = {
        "rows": placed(Shard(0), 7, 2),
        "columns": placed(Shard(1), 2, 5).bfloat16(),
        "short": placed(Shard(0), 2),
        "copied": placed(Replicate(), 3),
    }
    dcp.save({"model": model, "step": 5}, checkpoint_id=out / "dcp")
    dist.destroy_process_group()


def with_torch(out):
    import torch  # noqa: PLC0415

    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(save_distributed, (out, f"{scratch}/rendezvous"), nprocs=3)


def with_pickles(out):
    """Seeds for the fuzzers. It needs zstandard."""
    import torch  # noqa: PLC0415
    import torch.distributed.checkpoint as dcp  # noqa: PLC0415
    from torch.distributed.checkpoint._extension import ZStandard  # noqa: PLC0415

    (out := out / "pickled").mkdir()
    model, dense = torch.nn.Sequential(torch.nn.Linear(2, 1)), torch.eye(2)
    state = {
        "model": torch.nn.DataParallel(model).state_dict(),
        "whole": model,
        "optimizer": {"state": {"0.bias": {}}, "param_groups": [{"params": ["0.bias"]}]},
        "args": argparse.Namespace(out=Path("a/b"), day=datetime.date(2020, 1, 2), seen={b"\xff"}),
        "values": [-(2**70), 1j, range(2), torch.device("cpu"), {(1,): collections.deque([2])}],
        "arrays": (counting(2, 3).T, np.float16(1), np.array(["a"])),
        "tensors": [
            dense.t(),
            dense.to_sparse(),
            torch.quantize_per_tensor(dense, 1, 0, torch.qint8),
        ],
    }
    for protocol in (2, 5):
        torch.save(state, out / f"protocol_{protocol}.pt", pickle_protocol=protocol)
    torch.save(state | {"whole": None}, out / "before_zip.pt", _use_new_zipfile_serialization=False)
    np.savez_compressed(out / "arrays.npz", a=counting(2, 3).T.astype(">i2"), b=[["é", "bc"]])
    layouts = {
        "dcp_zstd": {"_extensions": [ZStandard()]},
        "dcp_safetensors": {"serialization_format": dcp.filesystem.SerializationFormat.SAFETENSORS},
    }
    with contextlib.chdir(out):  # The metadata records its path.
        for name, options in layouts.items():
            writer = dcp.FileSystemWriter(name, **options)
            dcp.save({"w": dense, "list": [dense[0], {"a": 1}]}, storage_writer=writer)


if __name__ == "__main__":
    makers = {
        "tensorflow": with_tensorflow,
        "transformers": with_transformers,
        "torch": with_torch,
        "pickled": with_pickles,
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("library", choices=makers)
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    makers[arguments.library](arguments.directory)
