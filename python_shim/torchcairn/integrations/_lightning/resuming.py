"""Which checkpoint Lightning's Trainer resumes from, and what it lacks for an exact resume."""

import fnmatch
import glob
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fsspec.core import url_to_fs

import torchcairn as tc
from torchcairn._upstream.loaders import Resumable, needs_help
from torchcairn._upstream.torch_files import from_tensor, to_tensor

LAST = "last"
RANKS_KEY = "torchcairn"
# Whoever asks for one of these means the newest there is.
_LATEST = re.compile(r"(last(-v\d+)?|hpc_ckpt_\d+)\.\w+")


def means_newest(path: str) -> bool:
    return path == LAST or bool(_LATEST.fullmatch(Path(path).name))


def last_of(trainer: Any) -> str | None:
    """As Lightning chooses it, which on a bucket finds nothing."""
    times = {}
    for callback in trainer.checkpoint_callbacks:
        paths = [callback.ckpt_path] if hasattr(callback, "ckpt_path") else []
        if hasattr(callback, "_find_last_checkpoints"):
            callback._fs.invalidate_cache()
            found = callback._find_last_checkpoints(trainer)
            paths = [os.path.join(callback.dirpath, Path(it).name) for it in found]  # noqa: PTH118
            paths += glob.glob(f"{glob.escape(str(callback.dirpath))}/last*.replaced")  # noqa: PTH207
        for path in paths:
            system = url_to_fs(path)[0]
            if system.isfile(path) or Path(path).is_dir():
                times[path] = system.modified(path).timestamp()
            elif Path(path).is_symlink() or system.exists(path):
                times[path] = 0
    return max(times, key=lambda it: times[it], default=None)


def others_beside(path: str, trainer: Any) -> list[str]:
    """This run's finished checkpoints, newest first. Another run's may lie beside them."""
    directory, name = os.path.split(path.rstrip("/"))
    suffix, times = Path(name).suffix, {}
    for folder, pattern in map(os.path.split, _patterns_of(trainer)):
        for each in Path(directory).glob(folder) if folder else [directory or "."]:
            for entry in tc.Series(each, suffix=suffix, local=True).entries():
                is_named_so = fnmatch.fnmatchcase(Path(entry.path).name, pattern + suffix)
                is_other = os.path.realpath(entry.path) != os.path.realpath(path)
                if is_named_so and is_other and entry.standing != "unfinished":
                    times[entry.path] = entry.time
    return sorted(times, key=lambda it: (times[it], it), reverse=True)


def _patterns_of(trainer: Any) -> Iterator[str]:
    patterns = ["last", "hpc_ckpt_*"]
    for callback in trainer.checkpoint_callbacks:
        template = getattr(callback, "filename", None) or "{epoch}-{step}"
        field = r"\1=*" if getattr(callback, "auto_insert_metric_name", True) else "*"
        patterns.append(re.sub(r"\{([^:}]*)[^}]*\}", field, glob.escape(template)))
    return (it + ending for it in patterns for ending in ("", "-v[0-9]*"))


class Positions:
    """Each rank's generators and data loaders, during one fit()."""

    def __init__(self, trainer: Any, saved: torch.Tensor | None, weights_only: bool | None) -> None:
        ranks = [] if saved is None else from_tensor(saved, weights_only)
        is_same_size = len(ranks) == trainer.world_size
        self._own = ranks[trainer.global_rank] if is_same_size else None
        self._loaders: list[Resumable | None] = []
        self._is_placed = False
        self._resumed_with: object = None  # The loaders, until the first epoch begins.

    def gather(self, trainer: Any) -> torch.Tensor:
        """All ranks call it. The first gets all."""
        progress, fetcher = (
            trainer.fit_loop.epoch_loop.batch_progress,
            trainer.fit_loop._data_fetcher,
        )
        unused = (
            len(getattr(fetcher, "batches", ()))
            + progress.current.ready
            - progress.current.processed
        )
        combined = trainer.fit_loop._combined_loader
        own = {
            "generators": tc.RNG().value.state_dict(),
            "loaders": [None if it is None else it.position() for it in self._loaders],
            "stateful": combined._state_dicts() if combined is not None else [],
            "loaded_in": float(trainer.fit_loop._last_train_dl_reload_epoch),
            "unused": unused if progress.current.ready and not progress.is_last_batch else None,
        }
        ranks: Any = [own]
        if trainer.world_size > 1 and dist.is_initialized():
            ranks = [None] * trainer.world_size if trainer.is_global_zero else None
            dist.gather_object(own, ranks)
        return to_tensor(ranks)

    def watch(self, fit_loop: Any) -> None:
        """Just before the first pass over new loaders."""
        combined = fit_loop._combined_loader
        self._loaders = [Resumable(it) if needs_help(it) else None for it in combined.flattened]
        peers: list[_Passes] = []
        combined._torchcairn_loaders = [
            it if own is None else _Passes(own, peers)
            for own, it in zip(self._loaders, combined.flattened, strict=True)
        ]
        if self._own is None or self._is_placed or not fit_loop._loaded_from_state_dict:
            return
        self._is_placed = True
        fit_loop._combined_loader_states_to_load = self._own["stateful"]
        tc.RNG().value.load_state_dict(self._own["generators"])
        for passes, position in zip(
            combined._torchcairn_loaders, self._own["loaders"], strict=False
        ):
            if isinstance(passes, _Passes) and position is not None:
                passes.go_to(position, self._own["unused"])

    def start(self, fit_loop: Any, run_hooks: Any) -> None:
        """The hooks at the start of training must not move the generators of a resumed run."""
        if self._own is None:
            run_hooks()
            return
        if not self._is_placed:  # The loaders were set up before the checkpoint was loaded.
            self.watch(fit_loop)
            fit_loop._load_combined_loader_states.__wrapped__(fit_loop)
            iter(fit_loop._data_fetcher)
        generators = tc.RNG().value
        has_begun = (
            any(it is not None and it.is_open for it in self._loaders)
            and self._own["unused"] is None
        )
        state = generators.state_dict() if has_begun else self._own["generators"]
        run_hooks()
        generators.load_state_dict(state)
        fit_loop._last_train_dl_reload_epoch = self._own["loaded_in"]
        self._own, self._resumed_with = None, fit_loop._combined_loader

    def begin_epoch(self, fit_loop: Any) -> None:
        """Lightning starts loaders that it has made anew a second time, but not after a resume."""
        earlier, self._resumed_with = self._resumed_with, None
        if earlier is None or earlier is fit_loop._combined_loader or not fit_loop.is_resuming:
            return
        iter(fit_loop._data_fetcher)
        # It would take the last batch of a shorter epoch for one inside this.
        if fit_loop.epoch_loop.restarted_on_train_batch_end and fit_loop.max_batches < math.inf:
            fit_loop.epoch_loop.batch_progress.current.completed = fit_loop.max_batches


class _Passes:
    """What Lightning iterates over. After a resume, a pass begins only when a batch is wanted."""

    def __init__(self, loader: Resumable, peers: list["_Passes"]) -> None:
        self._loader, self._peers = loader, peers
        self._is_resuming, self._consumed = False, None
        self._begun: Iterator[Any] = iter(())
        peers.append(self)

    def go_to(self, position: dict[str, Any], unused: int | None) -> None:
        is_inside = unused is not None and "fetched" in position
        self._loader.go_to(position, is_inside_pass=is_inside)
        self._is_resuming = True
        self._consumed = max(position["fetched"] - unused, 0) if is_inside else None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._resumed() if self._is_resuming else iter(self._loader)

    def _begin(self) -> None:
        if self._is_resuming:
            self._is_resuming, loader, consumed = False, self._loader, self._consumed
            self._begun = iter(loader) if consumed is None else loader.rest_after(consumed)

    def _resumed(self) -> Iterator[Any]:
        for it in self._peers:  # Lightning starts all before it takes a batch of any.
            it._begin()
        yield from (self._begun)
