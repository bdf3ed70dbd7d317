"""Saving to, removing and choosing among the paths that Lightning names."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torchcairn as tc
from torchcairn.integrations import _first_rank
from torchcairn.integrations._common import logger

_STOCK_SHARD_FILES = ("*.distcp", ".metadata", "meta.pt")
_SCHEMES = ("file", "s3", "gs", "hdfs")
# Whoever asks for one of these means the newest there is.
_LATEST = re.compile(r"(last(-v\d+)?|hpc_ckpt_\d+)\.\w+")


def is_reachable(path: str) -> bool:
    """Lightning takes every URL that fsspec does."""
    return "://" not in path or path.split("://", maxsplit=1)[0] in _SCHEMES


def _aside(path: str) -> str:
    """Where a checkpoint waits while one of the other kind, file or directory, takes its name."""
    return path.rstrip("/") + ".replaced"


def _denied_by(*paths: Path) -> int:
    """The permissions to withhold from what replaces them: all, of those who cannot read them."""
    modes = [it.stat().st_mode for it in paths]
    return sum(who for who in (0o070, 0o007) if not all(it & who & 0o044 for it in modes))


class Saves:
    """One writer's saves and removals, in their order."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._last: tc.SaveHandle | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Saves, (self._options,)  # Spawned ranks get their strategy by pickle.

    def make_way(self, path: str) -> None:
        """On the first rank, before start(): a checkpoint is a directory, and not a link."""
        self.wait()
        if Path(path).is_symlink():
            Path(path).unlink()
        elif Path(path).is_file():
            denied = _denied_by(Path(path))
            Path(path).replace(_aside(path))
            if denied:
                Path(path).mkdir(mode=0o777 & ~denied)

    def start(self, path: str, state: Any, *, is_first: bool, **options: Any) -> None:
        self.wait()
        options = {"take_over": _STOCK_SHARD_FILES, **options, **self._options}
        self._last = tc.save_async(path, state, **options)
        if is_first:
            tc.remove(_aside(path), after=self._last, everything=True)
            # ModelCheckpoint takes a crashed save for a name in use, and counts on from it.
            first = re.sub(r"-v\d+(\.\w+)$", r"\1", path)
            is_named_by_users = _LATEST.fullmatch(Path(path).name)
            if first != path and not is_named_by_users and tc.standing(first) == "unfinished":
                tc.remove(first, after=self._last)
        _first_rank.track(self._last)
        if Path(path).name.startswith("hpc_ckpt_"):  # Slurm is about to requeue the job.
            self.wait()

    def save_as_stock(self, path: str, save: Callable[[], object], *, is_first: bool) -> None:
        self.wait()
        is_ours = is_first and "://" not in path and Path(path).is_dir()
        is_ours = is_ours and tc.standing(path) != "foreign"
        if is_ours:
            tc.remove(_aside(path), everything=True)
            Path(path).replace(_aside(path))
        save()
        if is_ours:
            old, new = Path(_aside(path)), Path(path)
            if denied := _denied_by(old, *old.glob("manifest.pb")):
                new.chmod(new.stat().st_mode & ~denied)
            tc.remove(_aside(path), everything=True)

    def remove(self, path: str) -> None:
        tc.remove(path, after=self._last, everything=True)
        if self._last is not None:
            _first_rank.track(self._last)

    def wait(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            last.wait()


def choose(path: str, strategy: Any = None) -> str | None:
    """What to load for `path`. None if it stands for the newest, and none was ever finished."""
    _first_rank.wait()
    standing = tc.standing(path)
    if standing in ("absent", "unfinished") and tc.standing(_aside(path)) != "absent":
        logger.warning("%r was being replaced, so the old one is loaded", path)
        return _aside(path)
    directory, name = os.path.split(path.rstrip("/"))
    if standing in ("absent", "foreign") or not _LATEST.fullmatch(name):
        return path
    try:
        tc.verify(path)
    except (tc.NotFoundError, tc.CorruptionError) as error:
        newest = _newest_sound(directory or ".", _patterns_of(strategy), Path(name).suffix)
        logger.warning("%s. %s", error, f"Loading {newest!r}" if newest else "There is no other")
        return newest
    return path


def _patterns_of(strategy: Any) -> list[str]:
    """What this run calls its checkpoints. Another run's may lie beside them."""
    trainer = getattr(getattr(strategy, "lightning_module", None), "_trainer", None)
    if trainer is None:
        return ["*"]
    patterns = ["last", "hpc_ckpt_*"]
    for callback in trainer.checkpoint_callbacks:
        template = getattr(callback, "filename", None) or "{epoch}-{step}"
        field = r"\1=*" if getattr(callback, "auto_insert_metric_name", True) else "*"
        patterns.append(re.sub(r"\{([^:}]*)[^}]*\}", field, glob.escape(template)))
    return patterns + [f"{it}-v[0-9]*" for it in patterns]


def _newest_sound(directory: str, patterns: list[str], suffix: str) -> str | None:
    times = {}
    for folder, name in map(os.path.split, patterns):
        for each in Path(directory).glob(folder) if folder else [directory]:
            for entry in tc.Series(each, suffix=suffix, local=True).entries():
                is_named_so = fnmatch.fnmatchcase(Path(entry.path).name, name + suffix)
                if is_named_so and entry.standing != "unfinished":
                    times[entry.path] = entry.time
    for path in sorted(times, key=lambda it: (times[it], it), reverse=True):
        try:
            if tc.standing(path) == "committed":
                tc.verify(path)
        except tc.CorruptionError as error:
            logger.warning("passing over %r: %s", path, error)
        else:
            return path
    if times:
        raise tc.CorruptionError(f"no checkpoint of this run in {directory!r} is sound")
    return None
