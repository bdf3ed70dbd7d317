"""Makes a trainer's sharded step one that its library resumes alone."""

import collections
import functools
import json
import operator
import os
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from torchcairn._api.converting import ConvertReport, export
from torchcairn._api.loading import CheckpointInfo, inspect, load, load_asset
from torchcairn._native.errors import AlreadyExistsError, UnsupportedError
from torchcairn._upstream.torch_files import from_tensor

PICKLED = "pickled"  # The key of all in a sharded checkpoint of Lightning's that is not sharded.
_TAG = "__torchcairn__"


def load_lightning_step(path: str, *, weights_only: bool | None = None, **options: Any) -> Any:
    """What Lightning would have in its file, from a checkpoint that is a directory."""
    checkpoint = _rebuilt(load(path, **options))
    if isinstance(checkpoint, dict) and PICKLED in checkpoint:
        checkpoint |= from_tensor(checkpoint.pop(PICKLED), weights_only)
    return checkpoint


def _rebuilt(thing: Any) -> Any:
    """Format version 1 has Lightning's objects as dicts that are tagged with their kind."""
    if isinstance(thing, collections.deque):
        return collections.deque(map(_rebuilt, thing), thing.maxlen)
    if type(thing) in (list, tuple):
        return type(thing)(map(_rebuilt, thing))
    if not isinstance(thing, dict):
        return thing
    for name, item in thing.items():
        thing[name] = _rebuilt(item)
    return _untagged(thing[_TAG], thing["contents"]) if _TAG in thing else thing


def _untagged(tag: str, contents: Any) -> Any:
    if tag == "Namespace":
        return Namespace(**contents)
    if tag == "defaultdict":
        factories = {it.__name__: it for it in (int, float, list, dict, set)}
        return collections.defaultdict(factories[contents[0]], contents[1])
    if tag == "AttributeDict":
        return _attribute_dict()(contents)
    import omegaconf  # noqa: PLC0415

    if tag == "OmegaConf class":
        return omegaconf.ListConfig if contents == "ListConfig" else omegaconf.DictConfig
    written, path = (contents, []) if tag == "OmegaConf" else contents
    return functools.reduce(operator.getitem, path, omegaconf.OmegaConf.create(written))


def _attribute_dict() -> Any:
    fabrics = (
        sys.modules.get(f"{it}.utilities") for it in ("lightning.fabric", "lightning_fabric")
    )
    return next((it.AttributeDict for it in fabrics if it), dict)


def convert_for_library(source: str, destination: str) -> ConvertReport:
    info, place = inspect(source), Path(destination)
    if not (isinstance(info.metadata, dict) and "entries" in info.metadata) or info.trimmed:
        raise UnsupportedError(f"{source!r} is no whole step of a trainer")
    if "://" in destination:
        raise UnsupportedError(f"{destination!r} is on no disk. Convert first, and then copy")
    if place.exists():
        raise AlreadyExistsError(f"{destination!r} exists already")
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".torchcairn-", dir=place.parent) as scratch:
        draft = Path(scratch, place.name)
        if "trainer_state.json" in info.assets or "objects" in info.metadata:
            _write_directory(source, info, draft)
        else:
            torch.save(load_lightning_step(source), draft)
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        shutil.move(draft, place)
    return ConvertReport(len(info.tensors), info.tensor_bytes, {}, {})


def _write_directory(source: str, info: CheckpointInfo, folder: Path) -> None:
    is_accelerate = "objects" in info.metadata
    names = {
        "model": "pytorch_model{}.bin",
        "scaler": "scaler.pt",
        "object": "custom_checkpoint_{}.pkl",
    }
    names |= {it: it + ("{}.bin" if is_accelerate else ".pt") for it in ("optimizer", "scheduler")}
    if is_accelerate:
        folder.mkdir()
    else:
        export(source, folder)
        del names["model"]
    for name in info.assets:
        if not (folder / name).exists():
            contents = load_asset(source, name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(
                contents if isinstance(contents, bytes) else json.dumps(contents).encode()
            )
    for key in info.metadata["entries"]:
        kind, _, number = key.partition("_")
        ending = (number or "0") if kind == "object" else key.removeprefix(kind)
        if kind in names and not (file := folder / names[kind].format(ending)).exists():
            torch.save(load(source, select=key)[key], file)
