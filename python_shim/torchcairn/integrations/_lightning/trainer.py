"""Lightning tells a plug-in nothing of its Trainer, so these wrap the Trainer's own steps.

Each does as before for a Trainer that has none of torchcairn's plug-ins or strategies.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchcairn._api.drafts import Draft
from torchcairn._upstream import lightning_internals as internals
from torchcairn._upstream import lightning_positions
from torchcairn.integrations._common import prepare_snapshot
from torchcairn.integrations._lightning import resuming
from torchcairn.integrations._lightning.saves import saves_of

_Method = Callable[..., Any]


def _on_advance_end(original: _Method, loop: Any, *arguments: Any) -> None:
    original(loop, *arguments)
    trainer = loop.trainer
    if (saves := saves_of(trainer.strategy)) is None:
        return
    saves.poll()
    if saves.run is None or internals.is_accumulating(loop):
        return
    if not hasattr(trainer.strategy, "_saves"):  # The plug-in gets state dicts, not live objects.
        bulk = trainer.model, *trainer.optimizers
        prepare_snapshot(saves.run, lambda: [dict(it.state_dict()) for it in bulk])
    if saves.run.is_save_called_for(trainer.global_step) or saves.run.should_stop:
        internals.save_last(trainer)
    if saves.run.should_stop:
        internals.stop_as_for_sigterm(loop)
    saves.run.leave_if_stopped()
    if costs := saves.run.cost_to_log():
        for logger in trainer.loggers:
            logger.log_metrics(costs, step=trainer.global_step)


def _on_run_end(original: _Method, loop: Any) -> None:
    if saves := saves_of(loop.trainer.strategy):  # A hook may upload the best checkpoint.
        saves.close()
        loop.trainer.strategy.barrier()
    original(loop)


def _save_by_callback(original: _Method, callback: Any, trainer: Any, path: str) -> None:
    if (saves := saves_of(trainer.strategy)) is None:
        original(callback, trainer, path)
        return
    callback._torchcairn_saves = saves
    is_allowed = saves.run is not None and saves.options.get("background", True)
    saves.may_defer = is_allowed and not internals.is_read_at_once(callback, trainer)
    is_last = Path(path).name.startswith(callback.CHECKPOINT_NAME_LAST)
    saves.is_best = not saves.may_defer or (callback.monitor is not None and not is_last)
    is_in_run = saves.run is not None and str(callback.dirpath) == saves.run.path_given
    if saves.has_nodes and is_in_run and not callback.save_weights_only:
        saves.step = trainer.global_step
    try:
        with saves.run.stalling() if saves.run else contextlib.nullcontext():
            original(callback, trainer, path)
    finally:
        saves.may_defer, saves.step = False, None


def _wait_for_path(callback: Any, path: str) -> None:
    """Whoever asks a ModelCheckpoint for a path is about to read it."""
    if saves := vars(callback).get("_torchcairn_saves"):
        saves.wait_for(path)


def _save_by_trainer(original: _Method, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    original(trainer, *arguments, **keywords)
    if (saves := saves_of(trainer.strategy)) and not saves.may_defer:
        saves.wait()
        trainer.strategy.barrier()


def _save_by_strategy(
    original: _Method, strategy: Any, checkpoint: Any, filepath: Any, *more: Any, **keywords: Any
) -> None:
    """Only the first rank has the file, but all keep the nodes' copies of it."""
    if (saves := saves_of(strategy)) and saves.step is not None:
        filepath = strategy.broadcast(filepath)
        if not strategy.is_global_zero:
            saves.start(os.fspath(filepath), Draft(), is_file=True, local=False)
    original(strategy, checkpoint, filepath, *more, **keywords)


def _file_exists(original: _Method, callback: Any, path: Any, trainer: Any) -> Any:
    saves = saves_of(trainer.strategy)
    if saves is None or path not in saves.promised:
        return original(callback, path, trainer)
    with internals.seeing_files(callback, saves.promised):
        return original(callback, path, trainer)


def _link_checkpoint(original: _Method, trainer: Any, target: str, link: str) -> None:
    if (saves := saves_of(trainer.strategy)) is None:
        original(trainer, target, link)
    elif trainer.is_global_zero and os.path.abspath(target) != os.path.abspath(link):  # noqa: PTH100
        saves.link(target, link)
        saves.poll()


def attach_to_trainers() -> None:
    for package in internals.imported_packages():
        _attach_to(package)


@functools.cache
def _attach_to(package: str) -> None:
    lightning_positions.attach_to(package)
    internals.watch_paths(package, _wait_for_path)
    internals.wrap_methods(
        package,
        choose_path=resuming.choose_path,
        resume=resuming.resume,
        end_batch=_on_advance_end,
        end_fit=_on_run_end,
        save_by_callback=_save_by_callback,
        save_by_trainer=_save_by_trainer,
        save_by_strategy=_save_by_strategy,
        file_exists=_file_exists,
        link=_link_checkpoint,
    )
