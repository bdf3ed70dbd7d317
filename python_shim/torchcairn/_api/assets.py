"""Side files."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchcairn._native import classes
from torchcairn._native.calls import call
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._state.kinds.configurations import as_written, is_configuration

Assets = Mapping[str, Any] | Callable[[Path], object] | None


class Layer(NamedTuple):
    """The assets of one call, which lie over those of the calls before."""

    assets: Assets
    is_optional: bool = False  # Whether the step is to be saved even if these cannot be.


class _Entry(NamedTuple):
    name: str
    asset: Any
    is_optional: bool


def by_name(assets: Assets) -> dict[str, Any]:
    if is_configuration(assets):
        return dict(as_written(assets))
    if callable(assets):
        return {"": assets}
    if assets and not isinstance(assets, Mapping):
        raise InvalidArgumentError(
            f"assets takes a dict of them by name, or a callback, not a {type(assets).__name__}"
        )
    for name in assets or {}:
        if not isinstance(name, str | bytes | os.PathLike):
            raise InvalidArgumentError(f"assets must have a str for a name, not {name!r}")
    return dict(assets or {})


def _entries(layers: Sequence[Layer]) -> list[_Entry]:
    """Without what a later layer replaces, so that no callback runs in vain."""
    named: dict[str, _Entry] = {}
    unnamed: list[_Entry] = []
    for assets, is_optional in layers:
        for name, asset in by_name(assets).items():
            entry = _Entry(name, asset, is_optional)
            if name == "":
                unnamed = [*(it for it in unnamed if it.asset != asset), entry]
            else:
                named[name] = entry
    return [*unnamed, *named.values()]


def add_assets(
    arguments: classes.SaveArguments,
    layers: Sequence[Layer],
    cleanup: contextlib.ExitStack,
    on_missed_asset: Callable[[str], object] | None,
) -> None:
    """Runs the callbacks, each in a directory that lasts as long as `cleanup`."""
    for entry in _entries(layers):
        try:
            asset = _written_by(entry.asset, cleanup) if callable(entry.asset) else entry.asset
            fields = _fields(entry.name, asset)
            call(arguments.add_asset, name=entry.name, is_optional=entry.is_optional, **fields)
        except Exception as error:
            if not entry.is_optional or on_missed_asset is None:
                raise
            subject = f"the asset {entry.name!r}" if entry.name else "the callback"
            on_missed_asset(f"{subject} has failed with {error!r}")
            if entry.name:  # The other ranks may name it too.
                call(
                    arguments.add_asset,
                    name=entry.name,
                    path=os.fsencode(_empty_directory(cleanup)),
                )


def name_assets(arguments: classes.SaveArguments, layers: Sequence[Layer]) -> None:
    """For the ranks other than 0, which only checks that it has these too."""
    for entry in _entries(layers):
        call(arguments.add_asset, name=entry.name)


def _empty_directory(cleanup: contextlib.ExitStack) -> Path:
    # The copies of a private directory's files would be private too.
    parent = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="torchcairn-"))
    (directory := Path(parent, "files")).mkdir()
    return directory


def _written_by(callback: Callable[[Path], object], cleanup: contextlib.ExitStack) -> Path:
    callback(directory := _empty_directory(cleanup))
    return directory


def _fields(name: str, asset: Any) -> dict[str, Any]:
    if isinstance(asset, os.PathLike):
        return {"path": os.fsencode(asset)}
    if isinstance(asset, bytes):
        return {"contents": asset}
    if isinstance(asset, str) and os.path.exists(asset):  # noqa: PTH110
        raise InvalidArgumentError(
            f"the asset {name!r} is a str that names a file. Pass a Path to store the file, or "
            "bytes to store the text"
        )
    try:
        text = json.dumps(asset, indent=2, default=_listed)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"the asset {name!r} is not a Path, bytes, a callback or a JSON value: {error}"
        ) from None
    return {"contents": text.encode(), "is_json": True}


def _listed(array: Any) -> Any:
    if not hasattr(array, "tolist"):
        raise TypeError(f"it holds a {type(array).__name__}")
    return array.tolist()
