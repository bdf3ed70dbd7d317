"""What Lightning would pickle, as plain values and back. Only known containers are rebuilt."""

import argparse
import collections
import datetime
import decimal
import functools
import operator
import pathlib
import sys
import uuid
from typing import Any

import torch

from torchcairn.integrations._common import is_plain_tensor
from torchcairn.integrations._omegaconf import is_config, with_context

_TAG = "__torchcairn__"
_SAME_WHEN_LOADED = {
    *(type(None), bool, int, float, complex, str, bytes, bytearray, range),
    *(torch.dtype, torch.device, torch.Size, pathlib.PosixPath, pathlib.PurePosixPath),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(decimal.Decimal, uuid.UUID),
}
_DICTS = (dict, collections.OrderedDict, collections.Counter)
_FACTORIES = {it.__name__: it for it in (int, float, list, dict, set)}  # Of a defaultdict.
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)


class NeedsPickleError(Exception):
    """Something would not come back as what it is."""


def to_plain(thing: Any, key: str = "") -> Any:
    """Returns `thing` itself if nothing in it has to change."""
    cls = type(thing)
    if cls in _SAME_WHEN_LOADED or is_plain_tensor(thing) or _is_of_numpy(thing):
        return thing
    if cls in _DICTS:
        for name in thing:
            if to_plain(name, key) is not name:
                raise NeedsPickleError(f"a key of {key!r} is a {type(name).__name__}")
        return _with_items(thing, lambda name, it: to_plain(it, f"{key}.{name}".lstrip(".")))
    if cls in _SEQUENCES:
        return _with_items(thing, lambda name, it: to_plain(it, f"{key}.{name}"))
    if tagged := _tagged(thing):
        return {_TAG: tagged[0], "contents": to_plain(tagged[1], key)}
    raise NeedsPickleError(f"{key!r} is a {cls.__name__}, which only a pickle could bring back")


def from_plain(thing: Any, attribute_dict: type) -> Any:
    if type(thing) not in (*_DICTS, *_SEQUENCES):
        return thing
    thing = _with_items(thing, lambda _, it: from_plain(it, attribute_dict))
    is_tagged = isinstance(thing, dict) and _TAG in thing
    return _untagged(thing, attribute_dict) if is_tagged else thing


def _untagged(thing: dict[str, Any], attribute_dict: type) -> Any:
    if thing[_TAG] == "Namespace":
        return argparse.Namespace(**thing["contents"])
    if thing[_TAG] == "AttributeDict":
        return attribute_dict(thing["contents"])
    if thing[_TAG] == "defaultdict":
        factory, items = thing["contents"]
        return collections.defaultdict(_FACTORIES[factory], items)
    import omegaconf  # noqa: PLC0415

    if thing[_TAG] in ("OmegaConf", "OmegaConf part"):
        written, path = (thing["contents"], []) if thing[_TAG] == "OmegaConf" else thing["contents"]
        return functools.reduce(operator.getitem, path, omegaconf.OmegaConf.create(written))
    return omegaconf.ListConfig if thing["contents"] == "ListConfig" else omegaconf.DictConfig


def _is_of_numpy(thing: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy is None or not (type(thing) is numpy.ndarray or isinstance(thing, numpy.generic)):
        return False
    return bool(thing.dtype.kind in "biufc")


def _with_items(container: Any, convert: Any) -> Any:
    is_dict = isinstance(container, dict)
    old = container if is_dict else dict(enumerate(container))
    new = {name: convert(name, it) for name, it in old.items()}
    if all(new[name] is it for name, it in old.items()):
        return container
    if isinstance(container, collections.deque):
        return collections.deque(new.values(), container.maxlen)
    return type(container)(new if is_dict else new.values())


def _tagged(thing: Any) -> tuple[str, Any] | None:
    if type(thing) is argparse.Namespace:
        return "Namespace", vars(thing)
    if isinstance(thing, dict) and type(thing).__name__ == "AttributeDict":
        return "AttributeDict", dict(thing)
    for name, factory in _FACTORIES.items() if type(thing) is collections.defaultdict else ():
        if thing.default_factory is factory:
            return "defaultdict", [name, dict(thing)]
    library = sys.modules.get("omegaconf")
    if library is not None and (thing is library.DictConfig or thing is library.ListConfig):
        return "OmegaConf class", thing.__name__
    if not is_config(thing):
        return None
    written, path = with_context(thing)
    return ("OmegaConf part", [written, path]) if path else ("OmegaConf", written)
