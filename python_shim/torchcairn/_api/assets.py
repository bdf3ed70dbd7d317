"""Side files."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchcairn._native import classes
from torchcairn._native.calls import call
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._state.kinds.configurations import as_written, is_configuration

Assets = Mapping[str, Any] | Callable[[Path], object] | None


def _by_name(assets: Assets) -> Mapping[str, Any]:
    if is_configuration(assets):
        return dict(as_written(assets))
    return {"": assets} if callable(assets) else assets or {}


def merged(own: Assets, further: Assets) -> Mapping[str, Any]:
    """A name in `further` replaces the same in `own`. Two callbacks without a name both run."""
    own, further = _by_name(own), _by_name(further)
    first, second = own.get(""), further.get("")
    if callable(first) and callable(second) and first != second:
        return {**own, **further, "": lambda directory: (first(directory), second(directory))}
    return {**own, **further}


def add_assets(
    arguments: classes.SaveArguments, assets: Assets, cleanup: contextlib.ExitStack
) -> None:
    """Runs the callbacks, each in a directory that lasts as long as `cleanup`."""
    for name, asset in _by_name(assets).items():
        call(arguments.add_asset, name=name, **_fields(name, asset, cleanup))


def name_assets(arguments: classes.SaveArguments, assets: Assets) -> None:
    """For the ranks other than 0, which only checks that it has these too."""
    for name in _by_name(assets):
        call(arguments.add_asset, name=name)


def _fields(name: str, asset: Any, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    if callable(asset):
        # The copies of a private directory's files would be private too.
        parent = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="torchcairn-"))
        (directory := Path(parent, "files")).mkdir()
        asset(directory)
        asset = directory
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
