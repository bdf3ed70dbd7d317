"""Reads a .ckpt whole, whether it is a file or a directory."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import torchcairn as tc
from torchcairn._api.library_exports import load_lightning_step
from torchcairn._upstream import lightning_internals as internals
from torchcairn._upstream.torch_files import load_verified, plain_data_allowed
from torchcairn.integrations._common import check_not_saved_over, is_reachable, logger


def is_directory_of_ours(path: str) -> bool:
    """A sharded checkpoint, or one of format version 1."""
    return (
        is_reachable(path)
        and not internals.file_system_of(path).isfile(path)
        and tc.standing(path) in ("committed", "unfinished")
    )


def check_not_trimmed(path: str) -> None:
    if trimmed := tc.inspect(path).trimmed:
        raise tc.MismatchError(
            f"{path!r} cannot be resumed, since {trimmed[0]!r} has been trimmed from it. Resume "
            "from a step that is whole, or take its weights with load_from_checkpoint"
        )


@dataclass
class _Unresumable:
    """In the place of the optimizers' states, which Lightning goes through only to resume."""

    path: str

    def __iter__(self) -> Iterator[Any]:
        check_not_trimmed(self.path)
        return iter(())


def load(source: Any, map_location: Any = None, *, skipped: str = "", **keywords: Any) -> Any:
    """As Lightning's own, but verified."""
    if not isinstance(source, str | os.PathLike) or os.fspath(source).startswith("http"):
        return internals.load_file(source, map_location, **keywords)
    path = os.fspath(source)
    if Path(f"{path}.replaced").exists() and tc.standing(path) in ("absent", "unfinished"):
        logger.warning("%r was being replaced, so the old one is loaded", path)
        path += ".replaced"
    system = internals.file_system_of(path)
    system.invalidate_cache()
    if not is_directory_of_ours(path):
        with system.open(path, "rb") as file, plain_data_allowed():
            return load_verified(
                file, path, lambda *given: internals.load_file(*given, **keywords), map_location
            )
    check_not_saved_over(path, "*.distcp", "meta.pt")
    info = tc.inspect(path)
    has_skipped = any(key.startswith(f"{skipped}.") for key in (*info.tensors, *info.values))
    device = map_location if isinstance(map_location, str | torch.device) else None
    checkpoint = load_lightning_step(
        path, device=device, exclude=[skipped] * has_skipped, **keywords
    )
    if info.trimmed and "pytorch-lightning_version" in checkpoint:
        checkpoint["optimizer_states"] = _Unresumable(path)
    return checkpoint
