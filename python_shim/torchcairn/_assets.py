"""Side files, in the form that the ops take."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchcairn._errors import InvalidArgumentError

Assets = Mapping[str, Any] | Callable[[Path], object] | None


def assets_argument(assets: Assets, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    """Runs the callbacks, each in a directory that lasts as long as `cleanup`."""
    named = {"": assets} if callable(assets) else assets or {}
    return {name: _describe(name, asset, cleanup) for name, asset in named.items()}


def _describe(name: str, asset: Any, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    if callable(asset):
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="torchcairn-")))
        asset(directory)
        asset = directory
    if isinstance(asset, os.PathLike):
        return {"path": os.fsencode(asset), "contents": b"", "is_json": False}
    if isinstance(asset, bytes):
        return {"path": b"", "contents": asset, "is_json": False}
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
    return {"path": b"", "contents": text.encode(), "is_json": True}


def _listed(array: Any) -> Any:
    if not hasattr(array, "tolist"):
        raise TypeError(f"it holds a {type(array).__name__}")
    return array.tolist()
