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
    has_own,
    optimization,
    sample_of_weights,
)


def write_step(trainer: Any, run: LibraryRun, save: Callable[[], None]) -> None:
    """`save` is the library's. Where deferring fails, that writes all files itself from then on."""
    context = context_of(trainer)
    has_shards = is_sharded(bare_model(trainer)) or is_sharded(trainer.optimizer)
    try:
        context.saving = _write(trainer, run, save, has_shards=has_shards)
    except REFUSALS:
        if has_shards or not context.may_defer:
            raise
        context.may_defer = False
        context.saving = _write(trainer, run, save, has_shards=False)


def _write(
    trainer: Any, run: LibraryRun, save: Callable[[], None], *, has_shards: bool
) -> tc.SaveHandle | None:
    context, number = context_of(trainer), trainer.state.global_step
    saver = getattr(bare_model(trainer), "save_pretrained", None)
    is_usual = saver is None or saver.__module__.startswith(("transformers.", "peft."))
    draft = TrainerDraft(
        is_sharded=has_shards,
        defers_model=has_shards
        or (context.may_defer and is_usual and not has_own(trainer, *SAVING_MODEL)),
        defers_optimizer=has_shards or (context.may_defer and not has_own(trainer, SAVING[-1])),
    )
    path = run.path_of(number)
    folder = draft.make_folder(path, is_bulky=not (draft.defers_model and draft.defers_optimizer))
    try:
        with _collecting(trainer, Path(path), draft, folder), replaced(context, "draft", draft):
            save()
        note_best(trainer, run.path_given, is_saving=True)
        if trainer.args.should_save:
            trainer.state.save_to_json(str(folder / STATE_NAME))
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
    yield
    if trainer.args.world_size > 1:
        draft.gather()
    if may_write_there and trainer.args.should_save:
        for entry in set(step.glob("*")) - before:
            shutil.move(entry, folder / entry.name)
        for entry in set(folder.parent.iterdir()) - {folder}:
            shutil.move(entry, step.parent / entry.name)
        with contextlib.suppress(OSError):
            step.rmdir()


def _describe(trainer: Any, draft: TrainerDraft, folder: Path) -> None:
    context, model = context_of(trainer), bare_model(trainer)
    has_shards = is_sharded(model)
    files = draft.weights if draft.defers_model else pretrained.take_written_weights(folder)
    files = {} if has_shards else files
    weights = pretrained.weights_in(files)
    is_live = has_shards or (
        draft.defers_model and bool(files) and pretrained.are_views_of(model, weights)
    )
    has_changed = draft.sample is not None and not draft.sample.equal(sample_of_weights(trainer))
    is_live, has_changed = broadcast_object_list([is_live, has_changed])
    if has_changed and (draft.defers_model or draft.defers_optimizer):
        raise tc.UnsupportedError(
            f"{type(trainer).__name__}._save_checkpoint changes the weights around the save, which "
            "does not work with a sharded model. Use that class without TrainerMixin"
        )
    state = pretrained.state_to_save(model) if is_live else {}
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
    """The library looks for it beside the draft, or on this machine though it is in a bucket."""
    state = trainer.state
    path = os.path.join(directory, f"{PREFIX}{state.best_global_step}")  # noqa: PTH118 - As spelt.
    is_this_one = is_saving and state.best_global_step == state.global_step
    if state.best_global_step and (is_this_one or tc.standing(path) != "absent"):
        state.best_model_checkpoint = path
