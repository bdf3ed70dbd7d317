"""Lightning tells a plug-in nothing of its Trainer, so these wrap the Trainer's own steps.

Each does as before for a Trainer that has none of torchcairn's plug-ins or strategies.
"""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torchcairn as tc
from torchcairn._api.drafts import Draft
from torchcairn._upstream.patching import replaced, wrap
from torchcairn.integrations._common import is_reachable, logger, warn_of_fallback
from torchcairn.integrations._lightning.resuming import (
    LAST,
    RANKS_KEY,
    Positions,
    last_of,
    means_newest,
    others_beside,
)
from torchcairn.integrations._lightning.saves import Saves

_Method = Callable[..., Any]
_BYPASSING = ("FSDPStrategy", "ModelParallelStrategy")


def _saves_of(strategy: Any) -> Saves | None:
    owners = (strategy, getattr(strategy, "_checkpoint_io", None))
    found = (getattr(it, "_saves", None) for it in owners)
    return next((it for it in found if isinstance(it, Saves)), None)


def _positions_of(trainer: Any) -> Positions | None:
    positions: Positions | None = vars(trainer.fit_loop).get("_torchcairn_positions")
    return positions


def _keeper_of(trainer: Any) -> Any:
    """The first ModelCheckpoint whose checkpoints can be resumed."""
    callbacks = (it for it in trainer.checkpoint_callbacks if hasattr(it, "_save_last_checkpoint"))
    return next((it for it in callbacks if not it.save_weights_only), None)


def _parse_ckpt_path(
    original: _Method, connector: Any, task: Any, path: Any, *more: Any, **keywords: Any
) -> Any:
    is_left_for_later = path == LAST and _saves_of(connector.trainer.strategy)  # For all ranks.
    return LAST if is_left_for_later else original(connector, task, path, *more, **keywords)


def _resume_start(
    original: _Method, connector: Any, path: Any = None, *more: Any, **keywords: Any
) -> None:
    trainer = connector.trainer
    if (saves := _saves_of(trainer.strategy)) is None:
        original(connector, path, *more, **keywords)
        return
    if not hasattr(trainer.strategy, "_saves"):
        names = {it.__name__ for it in type(trainer.strategy).__mro__}
        if "DeepSpeedStrategy" in names and (
            reason := trainer.strategy.checkpoint_io._adopt(trainer.strategy)
        ):
            warn_of_fallback("Lightning", f"{reason} is not supported")
        for name in names.intersection(_BYPASSING):
            warn_of_fallback("Lightning", f"{name} does not work with CheckpointIO")
    saves.wait()
    load = functools.partial(_load_with, original, connector, more, keywords)
    wanted = path and os.fspath(path)
    is_newest = bool(wanted) and means_newest(wanted)
    if wanted == LAST:
        wanted = trainer.strategy.broadcast(last_of(trainer) if trainer.is_global_zero else None)
    is_fit = trainer.state.fn == "fit"
    if not (is_fit and _resume_from_nodes(trainer, saves, wanted, load, is_newest=is_newest)):
        if is_newest and wanted and is_reachable(wanted):
            _load_newest(trainer, wanted, load, may_start_afresh=path == LAST)
        else:
            load(wanted if path == LAST else path)
    if path == LAST and not connector._ckpt_path:
        logger.warning("there is no last checkpoint, so none is loaded")
    if is_fit:
        vars(trainer.fit_loop)["_torchcairn_positions"] = Positions(
            trainer, connector._loaded_checkpoint.get(RANKS_KEY), keywords.get("weights_only")
        )


def _load_with(original: _Method, connector: Any, more: Any, keywords: Any, path: Any) -> None:
    original(connector, path, *more, **keywords)


def _resume_from_nodes(
    trainer: Any, saves: Saves, wanted: str | None, load: _Method, *, is_newest: bool
) -> bool:
    """It opens the run, and says whether it has loaded a step that is further on than `wanted`."""
    keeper = _keeper_of(trainer)
    if keeper is None or trainer.fast_dev_run or not is_reachable(str(keeper.dirpath)):
        return False
    run = saves.open_run(
        str(keeper.dirpath), is_resuming=bool(wanted) or is_newest, local=trainer.world_size == 1
    )
    if run.furthest is None:
        return False
    if not (wanted or is_newest):
        raise tc.AlreadyExistsError(
            f"the nodes hold step {run.furthest} of {run.path_given!r}, and training would replace "
            "it. Pass ckpt_path='last' to continue that run, or overwrite=True among the options"
        )
    is_further = is_newest and trainer.strategy.broadcast(run.furthest >= _step_of(wanted))
    saves.found = step = run.choose(before=None if is_further else -1)
    if step is None:
        return False
    try:
        if step.metadata["is_file"]:
            step.fetch()
        load(str(Path(step.path, Path(step.metadata["name"]).name)))
    except tc.CorruptionError as error:
        logger.warning("passing over step %s on the nodes: %s", step.number, error)
        run.choose(before=-1)
        return False
    finally:
        saves.found = None
        step.close()
    saves.retired = list(step.metadata["retired"])
    trainer._checkpoint_connector._ckpt_path = os.path.join(run.path_given, step.metadata["name"])  # noqa: PTH118
    return True


def _step_of(path: str | None) -> int:
    try:
        info = tc.inspect(path or "")
    except tc.CheckpointError:
        return -1
    return (
        int(info.values.get("global_step", (info.metadata or {}).get("step", -1))) if path else -1
    )


def _load_newest(trainer: Any, path: str, load: _Method, *, may_start_afresh: bool) -> None:
    failure: Exception | None = None
    try:
        load(path)
    except (tc.CorruptionError, tc.NotFoundError, FileNotFoundError) as error:
        failure = error
    if failure is None:
        return
    if tc.standing(path) == "absent" and not Path(path).is_symlink():
        raise failure
    for other in trainer.strategy.broadcast(others_beside(path, trainer)):
        logger.warning("%s. Loading %r", failure, other)
        try:
            load(other)
        except tc.CorruptionError as error:
            failure = error
        else:
            return
    has_crashed = not Path(path).exists() or any(Path(path).glob("*.pending"))
    if isinstance(failure, tc.CorruptionError) or not (may_start_afresh and has_crashed):
        raise failure
    load(None)


def _dump_checkpoint(original: _Method, connector: Any, *arguments: Any, **keywords: Any) -> Any:
    checkpoint, trainer = original(connector, *arguments, **keywords), connector.trainer
    if (positions := _positions_of(trainer)) and "optimizer_states" in checkpoint:
        checkpoint[RANKS_KEY] = positions.gather(trainer)
    return checkpoint


def _load_combined_loader_states(original: _Method, loop: Any) -> None:
    if _saves_of(loop.trainer.strategy) and (positions := _positions_of(loop.trainer)):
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


def _on_advance_end(original: _Method, loop: Any, *arguments: Any) -> None:
    original(loop, *arguments)
    trainer = loop.trainer
    if (saves := _saves_of(trainer.strategy)) is None:
        return
    saves.poll()
    if saves.run is None or loop._should_accumulate():
        return
    if saves.run.is_save_called_for(trainer.global_step) or saves.run.should_stop:
        keeper = _keeper_of(trainer)
        with replaced(keeper, "save_last", True):
            keeper._save_last_checkpoint(trainer, keeper._monitor_candidates(trainer))
    if saves.run.should_stop:
        trainer._signal_connector.received_sigterm = True
        raise sys.modules[type(loop).__module__].SIGTERMException
    saves.run.leave_if_stopped()
    if costs := saves.run.cost_to_log():
        for logger in trainer.loggers:
            logger.log_metrics(costs, step=trainer.global_step)


def _on_run_end(original: _Method, loop: Any) -> None:
    if saves := _saves_of(loop.trainer.strategy):  # Its hooks may upload the best checkpoint.
        saves.close()
        loop.trainer.strategy.barrier()
    original(loop)


def _save_by_callback(original: _Method, callback: Any, trainer: Any, path: str) -> None:
    if (saves := _saves_of(trainer.strategy)) is None:
        original(callback, trainer, path)
        return
    callback._torchcairn_saves = saves
    is_allowed = saves.run is not None and saves.options.get("background", True)
    saves.may_defer = is_allowed and not _is_read_at_once(callback, trainer)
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


def _path_of_finished_save(name: str) -> property:
    """Whoever asks a ModelCheckpoint for a path is about to read it."""

    def get(callback: Any) -> Any:
        if name not in vars(callback):
            raise AttributeError(name)
        if saves := vars(callback).get("_torchcairn_saves"):
            saves.wait_for(vars(callback)[name])
        return vars(callback)[name]

    return property(get, lambda callback, path: vars(callback).update({name: path}))


def _is_read_at_once(callback: Any, trainer: Any) -> bool:
    """By a logger that uploads, or by a subclass of ModelCheckpoint."""

    def is_lightnings(thing: Any) -> bool:
        return getattr(thing, "__module__", "").startswith(("lightning", "pytorch_lightning"))

    own = (name for cls in type(callback).__mro__ if not is_lightnings(cls) for name in vars(cls))
    if any(it.startswith(("_save", "on_")) for it in own):
        return True
    hooks = ((it, getattr(it, "after_save_checkpoint", None)) for it in trainer.loggers)
    return any(hook and getattr(it, "_log_model", not is_lightnings(hook)) for it, hook in hooks)


def _save_by_trainer(original: _Method, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    original(trainer, *arguments, **keywords)
    if (saves := _saves_of(trainer.strategy)) and not saves.may_defer:
        saves.wait()
        trainer.strategy.barrier()


def _save_by_strategy(
    original: _Method, strategy: Any, checkpoint: Any, filepath: Any, *more: Any, **keywords: Any
) -> None:
    """Only the first rank has the file, but all keep the nodes' copies of it."""
    if (saves := _saves_of(strategy)) and saves.step is not None:
        filepath = strategy.broadcast(filepath)
        if not strategy.is_global_zero:
            saves.start(os.fspath(filepath), Draft(), is_file=True, local=False)
    original(strategy, checkpoint, filepath, *more, **keywords)


def _file_exists(original: _Method, callback: Any, path: Any, trainer: Any) -> Any:
    saves = _saves_of(trainer.strategy)
    if saves is None or path not in saves.promised:
        return original(callback, path, trainer)
    with replaced(callback, "_fs", SimpleNamespace(exists=saves.promised.get)):
        return original(callback, path, trainer)


def _link_checkpoint(original: _Method, trainer: Any, target: str, link: str) -> None:
    if (saves := _saves_of(trainer.strategy)) is None:
        original(trainer, target, link)
    elif trainer.is_global_zero and os.path.abspath(target) != os.path.abspath(link):  # noqa: PTH100
        saves.link(target, link)
        saves.poll()


@functools.cache
def attach_to(package: str) -> None:
    def find(module: str, name: str) -> Any:
        return getattr(importlib.import_module(f"{package}.{module}"), name)

    connector = find("trainer.connectors.checkpoint_connector", "_CheckpointConnector")
    fit_loop, keeper = find("loops.fit_loop", "_FitLoop"), find("callbacks", "ModelCheckpoint")
    wrap(connector, "_parse_ckpt_path", _parse_ckpt_path)
    wrap(connector, "resume_start", _resume_start)
    wrap(connector, "dump_checkpoint", _dump_checkpoint)
    wrap(fit_loop, "_load_combined_loader_states", _load_combined_loader_states)
    wrap(fit_loop, "on_run_start", _on_run_start)
    wrap(fit_loop, "on_run_end", _on_run_end)
    epoch_loop = find("loops.training_epoch_loop", "_TrainingEpochLoop")
    wrap(epoch_loop, "run", _run_epoch)
    wrap(epoch_loop, "on_advance_end", _on_advance_end)
    wrap(find("utilities.combined_loader", "CombinedLoader"), "__iter__", _iterate)
    wrap(keeper, "_save_checkpoint", _save_by_callback)
    for name in ("best_model_path", "last_model_path"):
        setattr(keeper, name, _path_of_finished_save(name))
    wrap(keeper, "file_exists", _file_exists)
    wrap(keeper, "_link_checkpoint", _link_checkpoint)
    wrap(find("trainer", "Trainer"), "save_checkpoint", _save_by_trainer)
    wrap(find("strategies", "Strategy"), "save_checkpoint", _save_by_strategy)
