"""Gives unpickled state dicts the keys that torchcairn would have given their owners."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchcairn._state.keys import join
from torchcairn._state.kinds.configurations import is_configuration
from torchcairn._state.state_dicts import is_optimizer_state


def normalise_keys(state: Any, live: object = None) -> None:
    mappings = dict(_mappings(state))
    for mapping in mappings.values():
        _drop_wrappers(mapping)
    for key, mapping in mappings.items():
        if is_optimizer_state(mapping) and not _is_taken_as_saved(key, live):
            _qualify_parameters(mapping, mappings)


def _is_taken_as_saved(key: str, live: Any) -> bool:
    """Whether it goes to the user's code, which hands it to set_state_dict(), say."""
    for name in key.split("."):
        if not isinstance(live, Mapping) or is_configuration(live):
            break
        live = live.get(name)
    is_ours = isinstance(live, torch.nn.Module | torch.optim.Optimizer)
    return hasattr(live, "load_state_dict") and not is_ours and not hasattr(live, "param_groups")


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
