"""Checkpoints that another library names. The decisions are made in plugin/run/series.h."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, cast

from typing_extensions import Unpack

from torchcairn._api.arguments import GroupOptions, check_names, restore_arguments
from torchcairn._api.groups import members_of
from torchcairn._api.saving import SaveHandle
from torchcairn._native import classes, wire
from torchcairn._native.calls import StrPath, call, path_argument, run
from torchcairn._native.errors import InvalidArgumentError

Standing = Literal["absent", "unfinished", "foreign", "committed"]


def standing(path: StrPath, *, marker: str = "") -> Standing:
    """What is at `path`. Another program's checkpoint is "foreign" if it has the file `marker`."""
    return cast(Standing, run(classes.Series.standing, path_argument(path), marker))


def expose(path: StrPath) -> None:
    """Adds to the top of a checkpoint what `safetensors` and `expose_assets` should have put there.

    Only a crash just after the commit, or a deletion, leaves any of it out.
    """
    run(classes.Series.expose, path_argument(path))


def remove(path: StrPath, *, after: SaveHandle | None = None, everything: bool = False) -> None:
    """Deletes a checkpoint, and with `everything` whatever else is at `path`. It is local.

    With `after`, it happens in the background once that save has committed, and never if it fails.
    """
    encoded = path_argument(path)
    _after(after, lambda save: run(classes.Series.remove, encoded, save, bool(everything)))


def save_file_again(source: StrPath, destination: StrPath, *, after: SaveHandle) -> None:
    """Gives a checkpoint that is one file a second, separate one, once `after` has written it."""
    paths = path_argument(source), path_argument(destination)
    _after(after, lambda save: run(classes.Series.save_file_again, *paths, save))


def _after(
    handle: SaveHandle | None, start: "Callable[[classes.Save | None], classes.Save | None]"
) -> None:
    if handle is None:
        start(None)
    elif not isinstance(handle, SaveHandle):
        raise InvalidArgumentError(f"after: expected what save_async returns, not {handle!r}")
    elif (removal := start(handle._running)) is not None:
        handle._removals.append(removal)


@dataclass(frozen=True)
class SeriesEntry:
    """One checkpoint of a series, which may be unfinished or another program's."""

    path: str
    number: int | None
    standing: Standing
    time: float
    """Seconds since 1970."""


class Series:
    """The checkpoints in `directory` that are named `<prefix><number><suffix>`, by number.

    Without a prefix, all whose names end in `suffix`, by time. Some may be another program's, which
    writes the file `marker` last. Among ranks it is collective, unless `local`.
    """

    def __init__(
        self,
        directory: StrPath,
        prefix: str | None = None,
        *,
        suffix: str = "",
        marker: str = "",
        **options: Unpack[GroupOptions],
    ) -> None:
        check_names(options, GroupOptions)
        self._directory = os.fspath(directory)
        self._options = options
        self._members = members_of(options, collective=True)
        self._core = call(
            classes.Series, path_argument(directory), prefix=prefix, suffix=suffix, marker=marker
        )

    def entries(self) -> list[SeriesEntry]:
        """Oldest first. It is local, and does not wait for a save in flight."""
        return [
            SeriesEntry(os.path.join(self._directory, os.fsdecode(name)), *rest)  # noqa: PTH118
            for name, *rest in wire.decode(run(self._core.entries))
        ]

    def latest(self) -> str | None:
        """The newest that is foreign, or is committed and verifies. None if none was finished."""
        with restore_arguments(self._members, self._options) as arguments:
            path = wire.decode(run(self._core.latest, arguments))
        return None if path is None else os.fsdecode(path)

    def prune(
        self,
        newest: StrPath,
        *,
        keep: int | None,
        spare: Iterable[StrPath] = (),
        after: SaveHandle | None = None,
    ) -> None:
        """Leaves `keep` finished checkpoints, with `newest` and those in `spare` among them.

        Of the others it deletes the whole directory, with any files that others have put there. It
        also clears away crashed saves. Rank 0 does the work, and `after` is as for remove().
        """
        if self._members.rank != 0:
            return
        spare = [spare] if isinstance(spare, str | os.PathLike) else spare
        name, *spared = (path_argument(it).rstrip(b"/").split(b"/")[-1] for it in (newest, *spare))
        _after(after, lambda save: run(self._core.prune, name, spared, save, keep=keep))
