"""What several integrations need."""

import functools
import logging
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

import torchcairn as tc
from torchcairn._api.library_runs import LibraryRun
from torchcairn._api.preparing import Preparation
from torchcairn._state.kinds.shards.zero_buffers import has_masters

logger = logging.getLogger("torchcairn")

Host: Any = object  # The base of a mixin, which calls what the class beside it has.
WEIGHTS_NAME = "model.safetensors"
_SCHEMES = ("file", "s3", "gs", "hdfs")
# What a library's own files can hold, though a state cannot.
REFUSALS = (tc.UnsupportedError, tc.InvalidArgumentError, tc.MismatchError)
_prepared = weakref.WeakSet[LibraryRun]()


@functools.cache
def warn_of_fallback(library: str, reason: str) -> None:
    """Once for each reason."""
    logger.warning("%s, so %s writes these checkpoints itself, without torchcairn", reason, library)


def prepare_snapshot(run: LibraryRun, bulk: Callable[[], object]) -> None:
    """Call it after a training step. With `overhead`, the first save then finds its memory ready.

    Several ranks would each prepare an equal share, though the first may write all the files.
    """
    if run.options.get("overhead") is not None and run.options["local"] and run not in _prepared:
        _prepared.add(run)
        Preparation(run._core, bulk(), run._exclude, is_paced=True)


def check_not_saved_over(checkpoint: str | os.PathLike[str], *stock_files: str) -> None:
    """The library's own save leaves a manifest in place, which then hides the newer state."""
    found = [it for pattern in stock_files for it in Path(checkpoint).glob(pattern)]
    if found and max(it.stat().st_mtime for it in found) > tc.inspect(checkpoint).time:
        raise tc.ConflictError(
            f"{os.fspath(checkpoint)!r} holds two checkpoints: the library itself has saved "
            f"{found[0].name} and more over torchcairn's. To load its files, delete manifest.pb "
            "and all that starts with 20 hexadecimal digits. To load the older state, delete its "
            "files"
        )


def is_reachable(path: str) -> bool:
    """Lightning and DCP take every URL that fsspec does."""
    return "://" not in path or path.split("://", maxsplit=1)[0] in _SCHEMES


def is_sharded(thing: Any) -> bool:
    """Whether no one rank has all of a module or an optimizer."""
    if isinstance(thing, torch.nn.Module):
        return any(isinstance(it, DTensor) or hasattr(it, "ds_id") for it in thing.parameters())
    inner = getattr(thing, "optimizer", thing)
    return hasattr(inner, "consolidate_state_dict") or has_masters(inner)
