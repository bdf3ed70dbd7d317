"""Side files."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchcairn._native import classes
from torchcairn._native.calls import call, logger
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._state.kinds.configurations import as_written, is_configuration

Callback = Callable[[Path], object]
Assets = Mapping[str, Any] | Callback | None


def _by_name(assets: Assets) -> Mapping[str, Any]:
    if is_configuration(assets):
        return dict(as_written(assets))
    return {"": assets} if callable(assets) else assets or {}


class _Layers:
    """Callbacks that each write into an empty directory. A later file replaces an earlier."""

    def __init__(self, below: Callback, above: Callback) -> None:
        earlier = below.callbacks if isinstance(below, _Layers) else [below]
        self.callbacks: list[Callback] = [*earlier, above]

    def __call__(self, directory: Path) -> None:
        for callback in self.callbacks:
            with contextlib.ExitStack() as cleanup:
                _move_over(_written_by(callback, cleanup), directory)


def _written_by(callback: Callback, cleanup: contextlib.ExitStack) -> Path:
    # The copies of a private directory's files would be private too.
    parent = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="torchcairn-"))
    (directory := Path(parent, "files")).mkdir()
    callback(directory)
    return directory


def _move_over(source: Path, target: Path) -> None:
    for entry in list(source.iterdir()):
        twin = target / entry.name
        # What a link leads to is the program's, and must not move.
        if all(it.is_dir() and not it.is_symlink() for it in (entry, twin)):
            _move_over(entry, twin)
        else:
            entry.replace(twin)


def merged(own: Assets, further: Assets) -> Mapping[str, Any]:
    """A name in `further` replaces the same in `own`. Two callbacks without a name both run."""
    own, further = _by_name(own), _by_name(further)
    first, second = own.get(""), further.get("")
    if callable(first) and callable(second) and first != second:
        return {**own, **further, "": _Layers(first, second)}
    return {**own, **further}


def without_deleted(assets: Assets, just_given: Assets, *, warn: bool) -> Mapping[str, Any]:
    """After a call that saved nothing, the program was free to delete that call's files."""
    kept, required = {}, _by_name(just_given)
    for name, asset in _by_name(assets).items():
        if name in required or not isinstance(asset, os.PathLike) or Path(asset).exists():
            kept[name] = asset
        elif warn:
            logger.warning("the asset %r is left out, since %r has gone", name, os.fspath(asset))
    return kept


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
        asset = _written_by(asset, cleanup)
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
