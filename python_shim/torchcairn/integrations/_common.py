"""What several integrations need."""

import contextlib
import functools
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import torchcairn as tc

logger = logging.getLogger("torchcairn")

Host: Any = object  # The base of a mixin, which calls what the class beside it has.
WEIGHTS_NAME = "model.safetensors"
_SAFETENSORS_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.float4_e2m1fn_x2),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
}


@functools.cache
def warn_of_fallback(library: str, reason: str) -> None:
    """Once for each reason."""
    logger.warning("%s, so %s writes these checkpoints itself, without torchcairn", reason, library)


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


def is_plain_tensor(thing: object) -> bool:
    """No subclass, and so no shard either."""
    return type(thing) in (torch.Tensor, torch.nn.Parameter)


def fits_safetensors(weights: Mapping[str, Any]) -> bool:
    return all(
        is_plain_tensor(it) and it.layout == torch.strided and it.dtype in _SAFETENSORS_DTYPES
        for it in weights.values()
        if isinstance(it, torch.Tensor)
    )


@contextlib.contextmanager
def staging_for(checkpoint: Path, is_first: bool, barrier: Callable[[], object]) -> Iterator[Path]:
    """An empty directory of the checkpoint's name that all ranks share, for files to become assets.

    The hub's uploads skip what starts with an underscore.
    """
    root = checkpoint.parent / "_torchcairn-staging"
    if is_first:
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / checkpoint.name).mkdir()
    barrier()
    try:
        yield root / checkpoint.name
    finally:
        if is_first:
            shutil.rmtree(root, ignore_errors=True)
