"""Lets every rank wait for background work that only the first rank has started.

Rank 0 may save alone, though all ranks load. A barrier will not do, since not every rank gets to a
teardown or a load, so rank 0 keeps a key of the group's store changing for as long as it works.
"""

import contextlib
import os
import threading
import time
import uuid
from typing import Any

import torch.distributed as dist

import torchcairn as tc

_KEY = "torchcairn/first-rank-is-saving"
_POLL_SECONDS = 0.02
# An unchanging key was left by a rank that has died, perhaps in the job's previous life.
_STALE_SECONDS = 30

_lock = threading.Lock()
_running: list[tc.SaveHandle] = []
os.register_at_fork(after_in_child=_running.clear)


def _store() -> Any:
    is_group = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    world: Any = dist.group.WORLD if is_group else None
    return world and world.get_group_store()


def track(save: tc.SaveHandle) -> None:
    """Call it again when a removal has been added to the save."""
    store = _store()
    with _lock:
        _running[:] = [it for it in _running if not it.done()] + [save]
        if store is not None and dist.get_rank() == 0:
            store.set(_KEY, uuid.uuid4().hex)
            threading.Thread(
                target=_report, args=(store.clone(),), name="torchcairn-report"
            ).start()


def _report(store: Any) -> None:
    is_busy = True
    with contextlib.suppress(dist.DistError):  # The job is ending.
        while is_busy:
            time.sleep(_POLL_SECONDS)
            with _lock:
                is_busy = not all(it.done() for it in _running)
                store.set(_KEY, uuid.uuid4().hex if is_busy else "")


def wait() -> None:
    """A failure is for whoever holds the save's handle to hear of."""
    while not all(it.done() for it in list(_running)):
        time.sleep(_POLL_SECONDS)
    store = _store()
    if store is None or dist.get_rank() == 0:
        return
    seen, since = b"", time.monotonic()
    with contextlib.suppress(dist.DistError):  # Rank 0 has ended, and so has its work.
        while store.check([_KEY]) and (sign := store.get(_KEY)):
            if sign != seen:
                seen, since = sign, time.monotonic()
            elif time.monotonic() - since > _STALE_SECONDS:
                return
            time.sleep(5 * _POLL_SECONDS)
