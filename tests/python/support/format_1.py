"""What is stored in tests/data/format_1, which every later version must read.

Neither those files nor these values may change. `python format_1.py DIRECTORY` made the files.
"""

import collections
import io
import math
import pathlib
import random
import sys
import zipfile

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import torchcairn as tc
from ranks import run_ranks

ops, classes = torch.ops.torchcairn, torch.classes.torchcairn

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu float4_e2m1fn_x2 bits8 bits16 bits1x8 bits2x4 bits4x2"""

METADATA = {"commit": "4f2a", "sizes": [1, 2.5, None]}
ASSETS = {"vocabulary/words.txt": b"a b c", "stats.json": {"mean": [0.5]}}


def counting(*shape, first=0):
    return torch.arange(first, first + math.prod(shape), dtype=torch.float32).view(shape)


def trained(first):
    """A model and its optimizer, with values that no arithmetic or generator has a part in."""
    model = torch.nn.Linear(3, 4)
    model.load_state_dict({"weight": counting(4, 3, first=first), "bias": counting(4, first=first)})
    optimizer = torch.optim.Adam(model.parameters(), lr=1 / (first + 1))
    for parameter in model.parameters():
        optimizer.state[parameter] = {
            "step": torch.tensor(float(first)),
            "exp_avg": parameter.detach() + 100,
            "exp_avg_sq": parameter.detach() + 200,
        }
    return {"model": model, "optimizer": optimizer}


def plain_state():
    def of_dtype(name):
        dtype = getattr(torch, name)
        data = torch.arange(2 * dtype.itemsize, dtype=torch.uint8)
        return data.view(dtype)

    tied, shared = counting(2, 2), {"x": counting(1)}
    return {
        "dtypes": {name: of_dtype(name) for name in DTYPES.split()},
        "two chunks": (torch.arange(70_000) % 251).to(torch.uint8),
        "narrow": counting(5),
        "shapes": (torch.tensor(3), torch.empty(0, 2), counting(2, 3).T),
        "tied": {"a": tied, "b": tied, "c": shared, "d": shared},
        "names": {7: "integer", "7.x": "dotted", "ключ": "Cyrillic"},
        "scalars": [None, True, -5, 2**80, -0.0, math.inf, 1 + 2j, "é", b"\xff", bytearray(b"a")],
        "packed": ([1, -2], [0.5, 0.25], {1, 2}, frozenset("a"), range(1, 9, 2), {(1, 2): 3}),
        "objects": [torch.Size([2]), torch.int8, torch.device("cpu"), pathlib.Path("a/b")],
        "numpy": [np.arange(3, dtype=np.int16), np.float32(1.5), np.array(["a", "bc"])],
        "deque": collections.deque([counting(1)], maxlen=4),
    }


def seed_generators():
    torch.manual_seed(1)
    random.seed(2)
    np.random.seed(3)


def save_sharded(rank, path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    halves = [(slice(start + rank, start + rank + 1),) for start in (0, 4)]
    state = {
        "grid": distribute_tensor(counting(5, 7), mesh, [Shard(0), Shard(1)]),
        "rows": distribute_tensor(counting(3, 2), mesh, [Replicate(), Shard(0)]),
        "fused": tc.Sharded(counting(8, 2)[rank::4].clone(), (8, 2), halves),
        "cursor": tc.PerRank(10 * rank),
    }
    tc.save(path, state | trained(4))
    dist.barrier()


def save_run(path):
    """Step 40 is the best, until the run is rolled back past it."""
    with tc.Manager(path, None, metric="loss") as manager:
        for step, loss in (10, 3), (20, 1), (40, 0), (30, 2):
            if step == 30:
                manager.restore(20)
            manager.state = trained(step) | {"rng": tc.RNG()}
            seed_generators()
            manager.save(step, {"loss": loss})
        manager.save_recovery(31, 5)


def save_loops(path):
    with tc.Manager(path, {}, keep_last=1) as manager:
        for fold in manager.epochs(2, name="fold"):
            for epoch in manager.epochs(3):
                if (fold, epoch) == (1, 1):
                    return


class EveryOp(torch.nn.Module):
    """Each method takes an empty directory, and returns numbers that show what happened."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", counting(4, 3))
        self.mesh = classes.Mesh(["dp", "tp"], [2, 1], [1, 0])
        self.layout = classes.Layout(self.mesh, ["Shard(0)", "Replicate"])
        self.handle = classes.SaveHandle()
        self.manager = classes.Manager("run", keep_last=1, keep_best=1, metric="score", mode="max")

    @torch.jit.export
    def tensors(self, path: str):
        ops.save_tensors(path, ["w"], [self.weight])
        ops.verify(path)
        target = torch.zeros(4, 3, dtype=torch.float64)
        ops.restore_tensors(path, ["w"], [target], True)
        loaded = ops.load_tensors(path, ops.tensor_keys(path))[0]
        return [int(loaded.sum()), int(target.sum())]

    @torch.jit.export
    def shards(self, path: str):
        layout = self.layout.to_string()
        ops.save_shards(path, ["w"], [self.weight], [[4, 3]], ["[Shard(0)] on x=1"], 0)
        rows, column = torch.zeros(2, 3), torch.zeros(4, 1)
        ops.restore_shards(path, ["w"], [rows], [[4, 3]], [layout], 0)
        ops.save_slices(path, ["w"], [self.weight + 1], [[4, 3]], [[0, 0]])
        ops.restore_slices(path, ["w"], [column], [[4, 3]], [[0, 2]])
        return [int(rows.sum()), int(column.sum()), int(ops.load_shard(path, "w", layout, 1).sum())]

    @torch.jit.export
    def layouts(self, path: str):
        mesh = ops.parse_mesh(self.layout.mesh().to_string())
        layout = ops.parse_layout(classes.Layout(mesh, ["Shard(1)", "Replicate"]).to_string())
        coordinate = mesh.coordinate(0)
        assert coordinate is not None
        assert mesh == self.mesh
        assert not layout == self.layout  # noqa: SIM201
        assert classes.Mesh(mesh.names(), mesh.sizes()).to_string() == "dp=2,tp=1"
        origin = layout.boxes([4, 3], coordinate)[0][0]
        return mesh.submesh(["dp"], 0).ranks() + layout.local_shape([4, 3], coordinate) + origin

    @torch.jit.export
    def states(self, path: str):
        ops.save(path, self)
        self.handle = ops.save_async(path, (self, {"epoch": 3}))
        self.handle.wait()
        self.weight.zero_()
        missing, unused, mismatched = ops.restore(path, self, False, None, {"0": ""})
        epoch = ops.load_value(path, "1.epoch")
        assert isinstance(epoch, int)
        lengths = [len(missing), len(unused), len(mismatched)]
        return [int(self.weight.sum()), epoch, int(self.handle.done())] + lengths  # noqa: RUF005

    @torch.jit.export
    def steps(self, path: str):
        manager = self.manager
        for step in range(4):
            manager.save(step, self, {"score": -abs(step - 1.0)})
        manager.save_recovery(4, 9, self)
        resumed, point = manager.restore(self), manager.recovery()
        latest, best, score = manager.latest_step(), manager.best_step(), manager.best_metric()
        manager.wait()
        manager.close()
        assert resumed is not None
        assert point is not None
        assert latest is not None
        assert best is not None
        assert score is not None
        assert not manager.should_stop()
        assert manager.path(best).endswith("run/1")
        assert len(classes.Manager(path).steps()) + len(manager.status()[0]) == 0
        return manager.steps() + [resumed, point[1], latest, best, int(score)]  # noqa: RUF005


RESULTS = {
    "tensors": [66, 66],
    "shards": [51, 30, 21],
    "layouts": [1, 0, 4, 1, 0, 2],
    "states": [66, 3, 1, 0, 1, 0],
    "steps": [1, 3, 3, 9, 3, 1, 0],
}


def save_model(file, make=EveryOp):
    """Without the debugging records, which hold the paths of the machine that made it."""
    torch.jit.save(torch.jit.script(make()), whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file, "w") as target:
        for record in source.namelist():
            if not record.endswith(".debug_pkl"):
                target.writestr(record, source.read(record))


def main(directory):
    options = {"metadata": METADATA, "assets": ASSETS, "store_as": {"narrow": torch.bfloat16}}
    tc.save(directory / "single", plain_state() | trained(1), **options)
    run_ranks(4, save_sharded, directory / "sharded")
    save_run(directory / "run")
    save_loops(directory / "loops")
    save_model(directory / "model.pt")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
