"""Process groups that are made without torch.distributed.new_group()."""

import datetime
import itertools
from typing import Any

import torch
import torch.distributed as dist

from torchcairn._native.errors import GroupError

_CONNECTING_TIME = datetime.timedelta(minutes=10)
_store_group_numbers = itertools.count()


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


def gloo_group_beside(name: str, rank: int, size: int, prefix: str) -> StoreGroup | None:
    """A group of the ranks of `name`, with connections of its own. None without gloo.

    new_group() would need every process of the job. `prefix` must be new to the store.
    """
    if not dist.is_gloo_available():
        return None
    c10d: Any = torch._C._distributed_c10d
    store = c10d.PrefixStore(prefix, c10d._resolve_process_group(name).get_group_store())
    try:
        backend = c10d.ProcessGroupGloo(store, rank, size, _CONNECTING_TIME)
    except RuntimeError as error:
        raise GroupError(
            f"rank {rank} cannot connect to the other nodes by gloo. Set "
            f"GLOO_SOCKET_IFNAME to a network interface that they share: {error}"
        ) from None
    group = StoreGroup(store, rank, size)
    kind = c10d.ProcessGroup.BackendType.GLOO
    group.process_group._register_backend(torch.device("cpu"), kind, backend)
    return group
