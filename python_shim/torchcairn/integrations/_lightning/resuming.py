"""Which checkpoint Lightning's Trainer resumes from."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torchcairn as tc
from torchcairn._upstream import lightning_internals as internals
from torchcairn._upstream.lightning_positions import keep_positions
from torchcairn.integrations._common import is_reachable, logger
from torchcairn.integrations._lightning.saves import Saves, saves_of
from torchcairn.integrations._lightning.sharded import adopt

_Method = Callable[..., Any]
_LAST = "last"
# Whoever asks for one of these means the newest there is.
_LATEST = re.compile(r"(last(-v\d+)?|hpc_ckpt_\d+)\.\w+")


def choose_path(
    original: _Method, connector: Any, task: Any, path: Any, *more: Any, **keywords: Any
) -> Any:
    is_left_for_later = path == _LAST and saves_of(connector.trainer.strategy)  # For all ranks.
    return _LAST if is_left_for_later else original(connector, task, path, *more, **keywords)


def resume(
    original: _Method, connector: Any, path: Any = None, *more: Any, **keywords: Any
) -> None:
    trainer = connector.trainer
    if (saves := saves_of(trainer.strategy)) is None:
        original(connector, path, *more, **keywords)
        return
    if not hasattr(trainer.strategy, "_saves"):
        adopt(trainer.strategy, saves)
    saves.wait()

    def load(chosen: Any) -> None:
        original(connector, chosen, *more, **keywords)

    wanted = path and os.fspath(path)
    is_newest = bool(wanted) and (wanted == _LAST or bool(_LATEST.fullmatch(Path(wanted).name)))
    if wanted == _LAST:
        wanted = trainer.strategy.broadcast(_last_of(trainer) if trainer.is_global_zero else None)
    is_fit = trainer.state.fn == "fit"
    if not (is_fit and _resume_from_nodes(trainer, saves, wanted, load, is_newest=is_newest)):
        if is_newest and wanted and is_reachable(wanted):
            _load_newest(trainer, wanted, load, may_start_afresh=path == _LAST)
        else:
            load(wanted if path == _LAST else path)
    if path == _LAST and not trainer.ckpt_path:
        logger.warning("there is no last checkpoint, so none is loaded")
    if is_fit:
        keep_positions(trainer, tc.RNG().value, keywords.get("weights_only"))


def _resume_from_nodes(
    trainer: Any, saves: Saves, wanted: str | None, load: _Method, *, is_newest: bool
) -> bool:
    """Opens the run. Says whether the nodes had a step beyond `wanted`, which is then loaded."""
    keeper = internals.keeper_of(trainer)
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
    internals.note_resumed_from(trainer, os.path.join(run.path_given, step.metadata["name"]))  # noqa: PTH118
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
    for other in trainer.strategy.broadcast(_others_beside(path, trainer)):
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


def _last_of(trainer: Any) -> str | None:
    """Chosen by time, as in Lightning, whose own search finds nothing in a bucket."""
    times = {}
    for callback in trainer.checkpoint_callbacks:
        for path in internals.last_paths_of(callback, trainer):
            system = internals.file_system_of(path)
            if system.isfile(path) or Path(path).is_dir():
                times[path] = system.modified(path).timestamp()
            elif Path(path).is_symlink() or system.exists(path):
                times[path] = 0
    return max(times, key=lambda it: times[it], default=None)


def _others_beside(path: str, trainer: Any) -> list[str]:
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
