"""Opens the formats that are built on pickle as sources for the ops. C++ opens all others."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from torchcairn import _dcp, _native, _optimizers, _torch_files
from torchcairn._describe import describe
from torchcairn._errors import UnsupportedError
from torchcairn._graph import Kind, join


def open_pickled(path: bytes, *, check_tensors: bool = True) -> Any:
    """The subject for an op that reads `path`, which is None unless it is built on pickle."""
    found = _native.call("_find_pickle", {"path": path}).value
    if found is None:
        return None
    kind, name = found[0], os.fsdecode(found[1])
    if not name.startswith("/"):
        raise UnsupportedError(f"{name!r} is built on pickle. Copy it to a local path to read it")
    if kind == "torch":
        saved = _dcp.Unpickled(_torch_files.read(name, check_tensors=check_tensors))
    else:
        saved = _dcp.read(name)
    mappings = dict(_mappings(saved.state))
    for mapping in mappings.values():
        _drop_wrappers(mapping)
    for mapping in filter(_optimizers.is_state_dict, mappings.values()):
        _qualify_parameters(mapping, mappings)

    description = describe(saved.state, restoring=False)

    def row(tensor: torch.Tensor) -> int:
        return description.add_node(Kind.TENSOR, value=~description.add_tensor(tensor))

    chunks = [
        [row(it.whole), it.origin, row(it.data), row(it.stored_bytes), it.crc, it.file]
        for it in saved.chunks
    ]
    arguments = {
        "path": found[1],
        "format": kind,
        "state": description.argument(),
        "chunks": chunks,
        "unreadable": saved.unreadable,
    }
    return _native.call("_open_described", arguments, tensors=description.tensors).handle


def _mappings(state: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Each dict in a nest, once and with its key, outermost first."""
    ahead, seen = [("", state)], {id(state)}
    for key, thing in ahead:
        if isinstance(thing, dict):
            yield key, thing
        elif not isinstance(thing, list | tuple):
            continue
        for name, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
            if isinstance(item, dict | list | tuple) and id(item) not in seen and len(key) < 1000:
                seen.add(id(item))
                ahead.append((join(key, name), item))


def _drop_wrappers(mapping: dict[Any, Any]) -> None:
    """Takes what torch.compile and DataParallel add off the keys of a module's state dict."""
    metadata = getattr(mapping, "_metadata", None)
    is_weights = metadata is not None or all(map(torch.is_tensor, mapping.values()))
    if not mapping or not is_weights or set(map(type, mapping)) != {str}:
        return

    def segments(key: str) -> list[str]:
        return [segment for segment in key.split(".") if segment != "_orig_mod"]

    paths = [segments(key) for key in mapping]
    depth = 0
    while all(len(path) > depth + 1 and path[depth] == "module" for path in paths):
        depth += 1
    renamed = dict(zip((".".join(path[depth:]) for path in paths), mapping.values(), strict=True))
    if len(renamed) != len(mapping) or list(renamed) == list(mapping):
        return
    mapping.clear()
    mapping.update(renamed)
    if isinstance(metadata, dict):
        # A module's entry comes after its wrapper's, and replaces it.
        entries = {".".join(segments(str(key))[depth:]): entry for key, entry in metadata.items()}
        metadata.clear()
        metadata.update(entries)


def _qualify_parameters(optimizer: dict[Any, Any], mappings: dict[str, dict[Any, Any]]) -> None:
    """get_state_dict() names parameters from their model down. Here, keys start at the root."""
    try:
        groups, state = optimizer["param_groups"], optimizer["state"]
        names = {name for group in groups for name in group["params"]}
    except (TypeError, LookupError):
        return
    if set(map(type, names)) != {str} or not isinstance(state, dict):
        return
    owners = [key for key, mapping in mappings.items() if mapping is not state]
    owners = [key for key in owners if names <= mappings[key].keys()]
    if len(owners) > 1:  # Such as a model and its average.
        owners = [key for key in owners if key.rpartition(".")[2] in ("model", "state_dict")]
    if len(owners) != 1:
        return
    keys = {name: join(owners[0], name) for name in names}
    for group in groups:
        group["params"] = [keys[name] for name in group["params"]]
    optimizer["state"] = {keys.get(name, name): slots for name, slots in state.items()}
