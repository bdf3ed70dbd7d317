"""What PyTorch's own state dicts look like."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torchcairn._native.constants import TypeName


def is_optimizer_state(mapping: Mapping[Any, Any]) -> bool:
    return len(mapping) == 2 and "param_groups" in mapping and "state" in mapping


def versions_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict's _metadata in short: an entry that is only a version is that number."""
    return {
        path: entry["version"] if isinstance(entry, dict) and list(entry) == ["version"] else entry
        for path, entry in metadata.items()
    }


def metadata_of(versions: Mapping[str, Any]) -> OrderedDict[str, Any]:
    return OrderedDict(
        (path, entry if isinstance(entry, dict) else {"version": entry})
        for path, entry in versions.items()
        if entry != TypeName.TRANSIENT
    )
