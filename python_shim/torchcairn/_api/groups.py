"""Which ranks take part in a call."""

import datetime
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchcairn._native.errors import GroupError, InvalidArgumentError

ProcessGroup = Any  # torch.distributed has no such class in a build without it.

_CONNECTING_TIME = datetime.timedelta(minutes=10)
_store_group_numbers = itertools.count()


def _is_initialised() -> bool:
    return dist.is_available() and dist.is_initialized()


class StoreGroup:
    """What store_group() returns. C++ finds it by its `group_name` for as long as it lives."""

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


def gloo_group_beside(members: Members, prefix: str) -> StoreGroup | None:
    """A group of the same ranks with connections of its own. None in a build without gloo.

    new_group() would need every process of the job. `prefix` must be new to the store.
    """
    if not dist.is_gloo_available():
        return None
    c10d: Any = torch._C._distributed_c10d
    store = c10d.PrefixStore(prefix, c10d._resolve_process_group(members.group).get_group_store())
    try:
        backend = c10d.ProcessGroupGloo(store, members.rank, members.world_size, _CONNECTING_TIME)
    except RuntimeError as error:
        raise GroupError(
            f"rank {members.rank} cannot connect to the other nodes by gloo. Set "
            f"GLOO_SOCKET_IFNAME to a network interface that they share: {error}"
        ) from None
    group = StoreGroup(store, members.rank, members.world_size)
    kind = c10d.ProcessGroup.BackendType.GLOO
    group.process_group._register_backend(torch.device("cpu"), kind, backend)
    return group
