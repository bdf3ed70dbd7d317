"""The Trainer makes its checkpoint as ever, but in another place and without the large files."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

import torchcairn as tc
from torchcairn._api.library_runs import LibraryRun
from torchcairn._upstream import transformers_internals as internals
from torchcairn._upstream.patching import replaced
from torchcairn.integrations._common import REFUSALS, is_sharded
from torchcairn.integrations._transformers import pretrained
from torchcairn.integrations._transformers.context import (
    PREFIX,
    SAVING,
    SAVING_MODEL,
    STATE_NAME,
    TrainerDraft,
    bare_model,
    context_of,
    engine_of,
    has_own,
    may_use_files_at_once,
    optimization,
    sample_of_weights,
    seeds_of,
)


def write_step(trainer: Any, run: LibraryRun, save: Callable[[], None]) -> None:
    """`save` is the library's. Once deferring has failed, the library writes all files itself."""
    context = context_of(trainer)
    try:
        context.saving = _write(trainer, run, save)
    except REFUSALS:
        if has_shards(trainer) or not context.may_defer:
            raise
        context.may_defer = False
        context.saving = _write(trainer, run, save)


def has_shards(trainer: Any) -> bool:
    return is_sharded(bare_model(trainer)) or is_sharded(trainer.optimizer)


def bulk_of(trainer: Any) -> dict[str, Any]:
    return pretrained.state_to_save(bare_model(trainer), engine_of(trainer)) | optimization(trainer)


def _write(trainer: Any, run: LibraryRun, save: Callable[[], None]) -> tc.SaveHandle | None:
    context, number = context_of(trainer), trainer.state.global_step
    saver = getattr(bare_model(trainer), "save_pretrained", None)
    is_usual = saver is None or saver.__module__.startswith(("transformers.", "peft."))
    may_defer = context.may_defer and not may_use_files_at_once(trainer)
    must_defer = has_shards(trainer)
    draft = TrainerDraft(
        is_sharded=must_defer,
        defers_model=must_defer or (may_defer and is_usual and not has_own(trainer, *SAVING_MODEL)),
        defers_optimizer=must_defer or (may_defer and not has_own(trainer, SAVING[-1])),
    )
    path = run.path_of(number)
    if may_use_files_at_once(trainer) and not must_defer:
        is_free = "://" not in path and not any(Path(path).glob("*"))
        (draft.is_in_place,) = broadcast_object_list([is_free])
    folder = draft.make_folder(path, is_bulky=not (draft.defers_model and draft.defers_optimizer))
    try:
        with _collecting(trainer, Path(path), draft, folder), replaced(context, "draft", draft):
            save()
        if draft.is_in_place and not broadcast_object_list([(folder / STATE_NAME).exists()])[0]:
            draft.discard()  # The subclass has made no checkpoint of the library's.
            return None
        note_best(trainer, run.path_given, is_saving=True)
        if trainer.args.should_save:
            trainer.state.save_to_json(str(folder / STATE_NAME))
        draft.release_siblings(path)
        _describe(trainer, draft, folder)
        best, limit = trainer.state.best_model_checkpoint, trainer.args.save_total_limit
        keep, spare = limit if limit and limit > 0 else None, [Path(best).name] if best else []
        return run.write(number, draft, is_best=best == path, keep=keep, spare=spare)
    except BaseException:
        draft.discard()
        raise


@contextlib.contextmanager
def _collecting(trainer: Any, step: Path, draft: TrainerDraft, folder: Path) -> Iterator[None]:
    """The files of all ranks, and those that a subclass puts by the step's own path."""
    may_write_there = has_own(trainer, "_save_checkpoint", *SAVING)
    before = set(step.glob("*"))
    if may_write_there:
        trainer.accelerator.wait_for_everyone()
        step.mkdir(parents=True, exist_ok=True)
    # Older steps have to outlast the commit.
    with internals.deleting_no_steps(trainer) if draft.is_in_place else contextlib.nullcontext():
        yield
    if trainer.args.world_size > 1:
        draft.gather()
    if may_write_there and trainer.args.should_save:
        if draft.is_in_place and not (step / STATE_NAME).exists():
            return
        # Without its state, what is left at any moment passes for no checkpoint.
        for entry in sorted(set(step.glob("*")) - before, key=lambda it: it.name != STATE_NAME):
            shutil.move(entry, folder / entry.name)
        with contextlib.suppress(OSError):
            step.rmdir()


def _describe(trainer: Any, draft: TrainerDraft, folder: Path) -> None:
    context, model = context_of(trainer), bare_model(trainer)
    is_in_shards = is_sharded(model)
    files = draft.weights if draft.defers_model else pretrained.take_written_weights(folder)
    files = {} if is_in_shards and not draft.has_gathered else files
    weights = pretrained.weights_in(files)
    is_live = (
        is_in_shards
        or engine_of(trainer) is not None
        or (draft.defers_model and bool(files) and pretrained.are_views_of(model, weights))
    )
    has_changed = draft.sample is not None and not draft.sample.equal(sample_of_weights(trainer))
    is_live, has_changed = broadcast_object_list([is_live, has_changed])
    if has_changed and (draft.defers_model or draft.defers_optimizer):
        raise tc.UnsupportedError(
            f"{type(trainer).__name__}._save_checkpoint changes the weights around the save, which "
            "does not work with a sharded model. Use that class without TrainerMixin"
        )
    state = pretrained.state_to_save(model, engine_of(trainer)) if is_live else {}
    if draft.has_optimizer:
        state |= optimization(trainer)
    if not trainer.args.save_only_model:
        state["rng"] = tc.RNG(resize="keep")
        if context.loader is not None:
            state["loader"] = tc.PerRank(tc.Value(context.loader.position()), resize="keep")
    draft.metadata = {
        "entries": list(state),
        "step": trainer.state.global_step,
        "metrics": _metrics_of(trainer.state),
    }
    if "loader" in state and (loader := context.loader):
        place = {"epoch": loader.epoch(), "batches": loader.consumed()}
        draft.metadata["data"] = {"seeds": seeds_of(trainer), **place}
    if draft.has_optimizer and not draft.is_sharded:
        draft.metadata["optimizer_files"] = ["optimizer.pt", "scheduler.pt"]
    draft.state = {"model": weights} | state if weights else state
    if trainer.checkpoint_options.get("reuse"):
        files = pretrained.with_frozen_part_apart(model, files, folder)
    for name, tensors in files.items():
        draft.add_safetensors(name, tensors)


def _metrics_of(state: Any) -> dict[str, float]:
    """`torchcairn ls` shows them."""
    return {
        name: float(value)
        for logs in state.log_history[-2:]
        if logs.get("step") == state.global_step
        for name, value in logs.items()
        if isinstance(value, float) and not name.endswith(("_runtime", "_per_second"))
    }


def note_best(trainer: Any, directory: str, *, is_saving: bool) -> None:
    """The library looks for the best step beside the draft, and never in a bucket."""
    state = trainer.state
    path = os.path.join(directory, f"{PREFIX}{state.best_global_step}")  # noqa: PTH118 - As spelt.
    is_this_one = is_saving and state.best_global_step == state.global_step
    if state.best_global_step and (is_this_one or tc.standing(path) != "absent"):
        state.best_model_checkpoint = path
