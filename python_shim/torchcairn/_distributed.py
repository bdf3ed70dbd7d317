"""Process groups, and tensors of which this rank holds a shard."""

import itertools
import sys
from typing import Any

import torch
import torch.distributed as dist

from torchcairn._errors import InvalidArgumentError, UnsupportedError
from torchcairn._graph import Description
from torchcairn._wrappers import Sharded

ProcessGroup = Any  # torch.distributed has no such class in a build without it.

_store_group_numbers = itertools.count()


def _is_initialised() -> bool:
    return dist.is_available() and dist.is_initialized()


class StoreGroup:
    """What store_group() returns. The ops find it by its `group_name` for as long as it lives."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        c10d: Any = torch._C._distributed_c10d
        self.group_name = f"torchcairn-{next(_store_group_numbers)}"
        self.process_group = c10d.ProcessGroup(store, rank, size)
        c10d._register_process_group(self.group_name, self.process_group)
        self._unregister = c10d._unregister_process_group

    def __del__(self) -> None:
        self._unregister(self.group_name)

    def rank(self) -> int:
        return int(self.process_group.rank())

    def size(self) -> int:
        return int(self.process_group.size())


def store_group(store: Any, rank: int, size: int) -> StoreGroup:
    """A `group` for ranks that share a TCPStore or a FileStore. It needs no backend.

    It serves where torch.distributed is not initialised, or has no store, as under MPI.
    """
    if not isinstance(store, torch._C._distributed_c10d.Store) or not 0 <= rank < size:
        raise InvalidArgumentError(
            f"a group needs a torch.distributed.Store and a rank below its size, not "
            f"{type(store).__name__} and rank {rank} of {size}"
        )
    return StoreGroup(store, rank, size)


def membership(group: ProcessGroup | None, *, local: bool, collective: bool) -> dict[str, Any]:
    """The arguments that say who takes part. `collective` is the default without a group."""
    if local and group is not None:
        raise InvalidArgumentError("pass either group or local=True, not both")
    if local or (group is None and not _is_initialised()):
        return {"group": None, "rank": 0, "world_size": 1}
    members = dist.group.WORLD if group is None else group
    if not isinstance(members, (dist.ProcessGroup, StoreGroup)):
        raise InvalidArgumentError(
            f"group must be a process group that this rank is in, not {group!r}"
        )
    return {
        "group": members.group_name if collective or group is not None else None,
        "rank": members.rank(),
        "world_size": members.size(),
    }


def is_dtensor(thing: object) -> bool:
    # Importing it takes a second, and whoever has a DTensor has done so.
    return isinstance(thing, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def wrap_like(model: Any, local: torch.Tensor) -> Any:
    """A DTensor on the mesh and layout of `model`."""
    return type(model).from_local(
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def replicate_beside(model: Any, whole: torch.Tensor) -> Any:
    mesh = model.device_mesh
    replicate = sys.modules["torch.distributed.tensor"].Replicate
    return type(model).from_local(whole, mesh, [replicate()] * mesh.ndim)


class Layouts:
    """Adds sharded tensors to a description, and each layout once."""

    def __init__(self, out: Description) -> None:
        self._out = out
        self._numbers: dict[tuple[Any, ...], int] = {}

    def add_dtensor(self, tensor: Any, key: str, traits: int) -> int:
        mesh, placements = tensor.device_mesh, tensor.placements
        if (mesh, placements) not in self._numbers:
            coordinate = mesh.get_coordinate()
            self._numbers[mesh, placements] = len(self._out.layouts)
            self._out.layouts.append(
                {
                    "names": list(mesh.mesh_dim_names or (f"dim{i}" for i in range(mesh.ndim))),
                    "sizes": list(mesh.shape),
                    "ranks": mesh.mesh.flatten().tolist(),
                    "placements": [_placement(each, key) for each in placements],
                    "coordinate": None if coordinate is None else list(coordinate),
                }
            )
        local = tensor._local_tensor
        if hasattr(local, "trigger_wait"):  # The result of a collective that may be under way.
            local = local.trigger_wait()
        return self._add(tensor, local, tensor.shape, self._numbers[mesh, placements], traits)

    def add_sharded(self, sharded: Sharded, key: str) -> int:
        try:
            shape = [int(size) for size in sharded.global_shape]
            boxes = [_box(box, shape) for box in sharded.boxes]
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"cannot checkpoint {key!r}: Sharded takes a shape, and a list of boxes that are "
                f"each (origin, shape) or a tuple of slices ({error})"
            ) from None
        return self._add(sharded, sharded.local, shape, boxes, 0)

    def _add(
        self, original: object, local: torch.Tensor, shape: Any, how: object, traits: int
    ) -> int:
        child = self._out.add_tensor(local, traits)
        self._out.originals[~child] = original
        self._out.shardings.append([~child, list(shape), how])
        return child


def _placement(placement: Any, key: str) -> list[int]:
    """[axis, split factor], or nothing for a replica."""
    if placement.is_partial():
        raise UnsupportedError(
            f"cannot checkpoint {key!r}: it is {placement!r}, so no rank has its values. "
            "redistribute() it to Replicate or Shard first"
        )
    if placement.is_replicate():
        return []
    if type(placement).__name__ not in ("Shard", "_StridedShard", "StridedShard"):
        raise UnsupportedError(
            f"cannot checkpoint {key!r}: the placement {placement!r} is unknown. Describe the "
            "local shard with Sharded"
        )
    return [placement.dim, int(getattr(placement, "split_factor", 1))]


def _box(box: Any, shape: list[int]) -> list[list[int]]:
    parts = (box,) if isinstance(box, slice) else tuple(box)
    if not all(isinstance(part, slice) for part in parts):
        origin, sizes = parts
        return [[int(start) for start in origin], [int(size) for size in sizes]]
    parts += (slice(None),) * (len(shape) - len(parts))
    ranges = [range(size)[part] for size, part in zip(shape, parts, strict=True)]
    if any(span.step != 1 for span in ranges):
        raise ValueError("a slice has a step")
    return [[span.start for span in ranges], [len(span) for span in ranges]]
