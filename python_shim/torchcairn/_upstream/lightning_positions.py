"""What Lightning's checkpoint lacks for an exact resume: each rank's generators and loaders."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from torchcairn._upstream.lightning_internals import wrap_methods
from torchcairn._upstream.loaders import Resumable, needs_help
from torchcairn._upstream.patching import replaced
from torchcairn._upstream.torch_files import from_tensor, to_tensor

_Method = Callable[..., Any]
_RANKS_KEY = "torchcairn"


def attach_to(package: str) -> None:
    wrap_methods(
        package,
        dump_checkpoint=_dump_checkpoint,
        load_loader_states=_load_combined_loader_states,
        start_fit=_on_run_start,
        run_epoch=_run_epoch,
        iterate=_iterate,
    )


def keep_positions(trainer: Any, generators: Any, weights_only: bool | None) -> None:
    """Call it once fit() has loaded its checkpoint, if it has one."""
    saved = trainer._checkpoint_connector._loaded_checkpoint.get(_RANKS_KEY)
    ranks = [] if saved is None else from_tensor(saved, weights_only)
    own = ranks[trainer.global_rank] if len(ranks) == trainer.world_size else None
    trainer.fit_loop._torchcairn_positions = _Positions(own, generators)


def _positions_of(trainer: Any) -> "_Positions | None":
    return getattr(trainer.fit_loop, "_torchcairn_positions", None)


def _dump_checkpoint(original: _Method, connector: Any, *arguments: Any, **keywords: Any) -> Any:
    checkpoint, trainer = original(connector, *arguments, **keywords), connector.trainer
    if (positions := _positions_of(trainer)) and "optimizer_states" in checkpoint:
        checkpoint[_RANKS_KEY] = positions.gather(trainer)
    return checkpoint


def _load_combined_loader_states(original: _Method, loop: Any) -> None:
    if positions := _positions_of(loop.trainer):
        positions.watch(loop)
    original(loop)


def _iterate(original: _Method, combined: Any) -> Any:
    with replaced(
        combined, "_flattened", vars(combined).get("_torchcairn_loaders", combined._flattened)
    ):
        return original(combined)


def _on_run_start(original: _Method, loop: Any) -> None:
    positions = _positions_of(loop.trainer)
    positions.start(loop, lambda: original(loop)) if positions else original(loop)


def _run_epoch(original: _Method, loop: Any, *arguments: Any) -> None:
    if positions := _positions_of(loop.trainer):
        positions.begin_epoch(loop.trainer.fit_loop)
    original(loop, *arguments)


class _Positions:
    """Each rank's generators and data loaders, during one fit()."""

    def __init__(self, own: Any, generators: Any) -> None:
        self._own, self._generators = own, generators
        self._loaders: list[Resumable | None] = []
        self._is_placed = False
        self._resumed_with: object = None  # The loaders, until the first epoch begins.

    def gather(self, trainer: Any) -> torch.Tensor:
        """All ranks call it, and the first gets every rank's position."""
        progress = trainer.fit_loop.epoch_loop.batch_progress
        fetcher = trainer.fit_loop._data_fetcher
        unused = (
            len(getattr(fetcher, "batches", ()))
            + progress.current.ready
            - progress.current.processed
        )
        combined = trainer.fit_loop._combined_loader
        own = {
            "generators": self._generators.state_dict(),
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
        self._generators.load_state_dict(self._own["generators"])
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
        has_begun = (
            any(it is not None and it.is_open for it in self._loaders)
            and self._own["unused"] is None
        )
        state = self._generators.state_dict() if has_begun else self._own["generators"]
        run_hooks()
        self._generators.load_state_dict(state)
        fit_loop._last_train_dl_reload_epoch = self._own["loaded_in"]
        self._own, self._resumed_with = None, fit_loop._combined_loader

    def begin_epoch(self, fit_loop: Any) -> None:
        """Lightning starts loaders that it has made anew a second time, but not after a resume."""
        earlier, self._resumed_with = self._resumed_with, None
        if earlier is None or earlier is fit_loop._combined_loader or not fit_loop.is_resuming:
            return
        iter(fit_loop._data_fetcher)
        # Lightning would take the last batch of a shorter epoch for a batch inside this epoch.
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
        for it in self._peers:  # Lightning starts all loaders before it takes a batch.
            it._begin()
        yield from self._begun
