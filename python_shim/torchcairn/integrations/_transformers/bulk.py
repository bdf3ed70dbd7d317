"""What takes the place of the Trainer's own writing and reading of its large files.

It comes just before transformers.Trainer among the bases, so a subclass's methods run around it.
"""

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import torchcairn as tc
from torchcairn._api.drafts import put_files
from torchcairn._api.library_runs import Step
from torchcairn._upstream import transformers_internals as internals
from torchcairn._upstream.patching import replaced
from torchcairn._upstream.safetensors_calls import catching
from torchcairn._upstream.torch_files import pickled
from torchcairn.integrations import _deepspeed
from torchcairn.integrations._common import REFUSALS, is_sharded, logger
from torchcairn.integrations._transformers import pretrained
from torchcairn.integrations._transformers.context import (
    TrainerDraft,
    WrittenOnce,
    bare_model,
    context_of,
    engine_of,
    has_own,
    optimization,
    sample_of_weights,
)

_Trainer: Any = transformers.Trainer


class BulkTrainer(_Trainer):
    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        super()._save_checkpoint(*arguments, **keywords)
        if (draft := context_of(self).draft) and has_own(self, "_save_checkpoint"):
            draft.sample = sample_of_weights(self)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        place = os.fspath(self.args.output_dir if output_dir is None else output_dir)
        draft = _draft_in(self, output_dir)
        if draft and (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            weights = _weights_for_library(self, draft)
            if self.args.should_save:
                self._save(output_dir, weights)
        elif "://" in place:  # The library would take it for a directory on this machine.
            with tempfile.TemporaryDirectory() as folder:
                super().save_model(folder, _internal_call)
                put_files(folder, place)
        else:
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        arguments = copy.copy(self.args)
        for name in vars(arguments).keys() & {"hub_token", "push_to_hub_token"}:
            setattr(arguments, name, None)
        context, draft = context_of(self), _draft_in(self, output_dir)
        with contextlib.ExitStack() as patches:
            patches.enter_context(replaced(self, "args", arguments))
            if draft and draft.defers_model:
                patches.enter_context(
                    catching(Path(output_dir), draft.weights, takes_all=draft.is_sharded)
                )
            if draft and self.processing_class is not None and self.args.should_save:
                if (
                    not context.processor
                    or context.processor.processor is not self.processing_class
                ):
                    context.processor = WrittenOnce(self.processing_class)
                patches.enter_context(replaced(self, "processing_class", context.processor))
            super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        draft = _draft_in(self, output_dir)
        if not (draft and draft.defers_optimizer):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        draft.has_optimizer = True
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))
        if self.args.should_save and not draft.is_sharded:
            draft.add_torch_file("optimizer.pt", *pickled(self.optimizer.state_dict()))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with _step_at(self, resume_from_checkpoint) as step:
            if not _restore_model(self, step):
                super()._load_from_checkpoint(step.path, model)

    def _load_best_model(self) -> None:
        with _step_at(self, self.state.best_model_checkpoint) as step:
            if not _restore_model(self, step):
                with replaced(self.state, "best_model_checkpoint", step.path):
                    super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            with _step_at(self, checkpoint) as step:
                if not _restore_optimizer(self, step):
                    super()._load_optimizer_and_scheduler(step.path)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or context_of(self).has_resumed_generators:
            return
        with _step_at(self, checkpoint) as step:
            if "rng" in step.entries:
                step.restore({"rng": tc.RNG(resize="keep")})
            else:
                super()._load_rng_state(step.path)


def load_into_engine(trainer: Any, by_library: Any, engine: Any, path: str, **options: Any) -> None:
    """Takes the place of the function with which the Trainer resumes under DeepSpeed."""
    with _step_at(trainer, path) as step:
        if not _restore_model(trainer, step):
            with _deepspeed.loading_at_any_size(engine):
                by_library(engine, step.path, **options)


def _weights_for_library(trainer: Any, draft: TrainerDraft) -> Any:
    """None stands for the model's own state_dict(). All ranks call it."""
    engine, is_peft = engine_of(trainer), pretrained.is_peft(bare_model(trainer))
    if engine is not None and not is_sharded(trainer.model):
        return None
    if engine is not None and (is_peft or engine.zero_gather_16bit_weights_on_model_save()):
        draft.has_gathered = True
        return internals.gathered_weights(engine, only_trained=is_peft)
    return pretrained.weights_without_data(trainer.model)


def _is_left_by_zero(trainer: Any, step: Step) -> bool:
    """Whether DeepSpeed saved the step. A Trainer without DeepSpeed would drop its optimizer."""
    is_ours_to_read = not (step.world_size or trainer.is_deepspeed_enabled)
    return is_ours_to_read and any(Path(step.path).glob("global_step*/*zero_pp_rank_*"))


def _draft_in(trainer: Any, folder: object) -> TrainerDraft | None:
    draft = context_of(trainer).draft
    return draft if draft and folder == str(draft.folder) else None


@contextlib.contextmanager
def _step_at(trainer: Any, path: str) -> Iterator[Step]:
    if (step := context_of(trainer).step) and path == step.path:
        yield step
        return
    with contextlib.closing(Step.at(path, local=trainer.args.world_size == 1)) as step:
        yield step


def _restore_model(trainer: Any, step: Step) -> bool:
    """False if the library has to load. As there, keys may be missing or unused, with a warning."""
    model, is_strict = bare_model(trainer), trainer.checkpoint_options.get("strict", False)
    state = pretrained.state_to_restore(model, engine_of(trainer))
    if state.keys() <= set(step.entries):
        status = step.restore(state, strict=is_strict and "model" in state)
        if "trained" in state and not status.unused:
            status.expect_partial()  # The base model is missing.
        return True
    if _is_left_by_zero(trainer, step):
        tc.restore(
            step.path, {"model": model}, select="model", cast=True, strict=is_strict
        ).expect_partial()
        return True
    step.fetch()
    if trainer.is_deepspeed_enabled and step.world_size:
        step.restore_weights(engine_of(trainer), strict=is_strict)
        return True
    if trainer.is_deepspeed_enabled or not pretrained.has_other_names(model, step.path):
        step.verify()
        return False
    step.restore_weights(model, strict=is_strict, rename=internals.renaming_for(model))
    return True


def _restore_optimizer(trainer: Any, step: Step) -> bool:
    files = (Path(step.path, it) for it in step.metadata.get("optimizer_files", ()))
    if step.path == step.origin and (deleted := [it for it in files if not it.exists()]):
        logger.warning("%r has been deleted, so the optimizer starts afresh", str(deleted[0]))
        return True
    if _is_left_by_zero(trainer, step):
        if not (schedule := Path(step.path, "scheduler.pt")).exists():
            raise tc.MismatchError(
                f"{step.origin!r} has a scheduler of DeepSpeed's. Resume it under DeepSpeed"
            )
        state = {"model": bare_model(trainer), "optimizer": trainer.optimizer}
        tc.restore(step.path, state, select="optimizer", cast=True)
        trainer.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))
        return True
    if "optimizer" not in step.entries:
        if step.world_size and not any(Path(step.path).glob("optimizer*")):
            logger.warning("%r holds only the model, so the optimizer starts afresh", step.origin)
        return False
    parts = optimization(trainer)
    try:
        # Slots are found by the keys of their parameters.
        state = pretrained.state_to_restore(bare_model(trainer), engine_of(trainer)) | parts
        step.restore(state, select=[name for name in parts if name in step.entries])
    except REFUSALS:
        step.verify()
        if (
            trainer.is_fsdp_enabled
            or trainer.is_deepspeed_enabled
            or not Path(step.path, "optimizer.pt").exists()
        ):
            raise
        return False  # The library may find it close enough.
    # The slots follow their parameters, as they do in the library.
    if step.has_cast and not trainer.is_deepspeed_enabled:
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict())
    return True
