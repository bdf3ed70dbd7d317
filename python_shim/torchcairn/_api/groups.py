"""Which ranks take part in a call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from torchcairn._native.errors import InvalidArgumentError
from torchcairn._upstream.process_groups import StoreGroup

ProcessGroup = Any  # torch.distributed has no such class in a build without it.


def _is_initialised() -> bool:
    return dist.is_available() and dist.is_initialized()


def store_group(store: Any, rank: int, size: int) -> StoreGroup:
    """A `group` for ranks that share a TCPStore or a FileStore. It needs no backend.

    It serves where torch.distributed is not initialised, or has no store, as under MPI.
    """
    if not isinstance(store, dist.Store) or not 0 <= rank < size:  # type: ignore[attr-defined]
        raise InvalidArgumentError(
            f"a group needs a torch.distributed.Store and a rank below its size, not "
            f"{type(store).__name__} and rank {rank} of {size}"
        )
    return StoreGroup(store, rank, size)


class Members(NamedTuple):
    group: str | None  # Its name. None if this rank acts alone.
    rank: int
    world_size: int


def members_of(options: Mapping[str, Any], *, collective: bool) -> Members:
    """By the options `group` and `local`. `collective` is the default without either."""
    group, local = options.get("group"), options.get("local")
    if local and group is not None:
        raise InvalidArgumentError("pass either group or local=True, not both")
    if local or (group is None and not _is_initialised()):
        return Members(None, 0, 1)
    members = dist.group.WORLD if group is None else group
    if not isinstance(members, (dist.ProcessGroup, StoreGroup)):
        raise InvalidArgumentError(
            f"group must be a process group that this rank is in, not {group!r}"
        )
    name = members.group_name if collective or group is not None else None
    return Members(name, members.rank(), members.size())
