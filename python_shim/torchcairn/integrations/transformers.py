"""`from torchcairn.integrations.transformers import Trainer`, in place of transformers' own."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import transformers
from transformers.trainer_utils import has_length
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

import torchcairn as tc
from torchcairn._api.library_runs import LibraryRun, is_sigterm_fatal
from torchcairn._upstream import transformers_internals as internals
from torchcairn._upstream.prepared_loaders import PreparedLoader
from torchcairn.integrations import _deepspeed
from torchcairn.integrations._common import Host, logger, prepare_snapshot, warn_of_fallback
from torchcairn.integrations._transformers import announcing, resuming, saving
from torchcairn.integrations._transformers.bulk import BulkTrainer
from torchcairn.integrations._transformers.context import (
    PREFIX,
    SAVING,
    STATE_NAME,
    bare_model,
    context_of,
    has_own,
    may_use_files_at_once,
)

__all__ = ["Trainer", "TrainerMixin"]

_STOCK_FILES = (
    *("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*", "adapter_model.*"),
    *("optimizer.pt", "optimizer.bin", "optimizer_0"),
    *("scheduler.pt", "scaler.pt", "rng_state*.pth", "global_step*", "latest", "zero_to_*.py"),
)


class TrainerMixin(Host):
    """Put it first: `class MyTrainer(TrainerMixin, Seq2SeqTrainer)`."""

    checkpoint_options: Mapping[str, Any] = MappingProxyType({})  # See docs/guides/trainers.md.

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if issubclass(cls, transformers.Trainer) and not issubclass(cls, BulkTrainer):
            bases = [BulkTrainer if it is transformers.Trainer else it for it in cls.__bases__]
            cls.__bases__ = tuple(dict.fromkeys([*bases, BulkTrainer]))
        internals.wrap_own_saving(cls, _save_step_around_subclass)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **keywords: Any
    ) -> Any:
        wanted, context_of(self).processor = resume_from_checkpoint, None
        if _unsupported_set_up(self) or not (wanted or _makes_checkpoints(self)):
            return super().train(wanted, trial, *more, **keywords)
        with (
            _running(self, trial, is_resuming=bool(wanted)) as run,
            announcing.announcing_after_commit(self, run.path_of),
        ):
            damage = None
            for step in resuming.steps_to_try(self, run, wanted):
                if damage and step:
                    logger.warning("falling back to %r: %s", step.origin, damage)
                try:
                    with resuming.resuming_from(self, step):
                        return super().train(step and step.path, trial, *more, **keywords)
                except tc.CorruptionError as error:
                    if not (step and step.is_damaged):
                        raise
                    damage = error
            raise tc.CorruptionError(f"there is no sound checkpoint to resume from: {damage}")

    def wait_for_checkpoint(self) -> None:
        """Returns once the last checkpoint is durable and announced, or raises why it is not."""
        context = context_of(self)
        announcements, context.after_commit, context.saving = context.after_commit, [], None
        if context.run is not None:
            context.run.wait()
        for announce in announcements:
            announce()

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        # Every release logs this just before it loads the best model, and deletes checkpoints.
        if "train_runtime" in logs and (run := context_of(self).run):
            self.wait_for_checkpoint()
            context_of(self).run = None
            run.close()
            self.accelerator.wait_for_everyone()
            saving.note_best(self, run.path_given, is_saving=False)
        run = context_of(self).run
        costs = run.cost_to_log() if run and "loss" in logs else {}
        logs.update(costs)
        super().log(logs, *arguments, **keywords)
        for entry in self.state.log_history[-1:]:  # The saved history stays free of costs.
            for name in costs:
                entry.pop(name, None)

    def get_train_dataloader(self) -> Any:
        loader, context = super().get_train_dataloader(), context_of(self)
        if context.run and PreparedLoader.suits(loader):
            context.loader = PreparedLoader(loader)
        return loader

    def _get_output_dir(self, trial: Any) -> Any:
        draft = context_of(self).draft
        if draft and draft.folder and not draft.is_in_place:
            return str(draft.folder.parent)
        return super()._get_output_dir(trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        step, loader = context_of(self).step, context_of(self).loader
        if step and loader and resuming.place_in_data(self):
            step.restore({"loader": tc.PerRank(position := tc.Value(None), resize="keep")})
            if position.value is not None:
                loader.go_to(position.value)

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> Any:
        counts = super()._init_training_state(*arguments, **keywords)
        loader, place = context_of(self).loader, resuming.place_in_data(self)
        if loader and place and not has_length(loader.loader):
            return place["epoch"], place["batches"]
        return counts

    def _maybe_log_save_evaluate(
        self, loss: Any, norm: Any, model: Any, trial: Any, *more: Any, **keywords: Any
    ) -> None:
        context, number = context_of(self), self.state.global_step
        if context.step is not None:
            context.step.close()
        if context.after_commit and context.saving and context.saving.done():
            self.wait_for_checkpoint()
        if context.run and (context.run.furthest or 0) > number:
            context.run.choose(before=number)  # Training began again, with a smaller batch.
        if context.run:
            prepare_snapshot(context.run, lambda: saving.bulk_of(self))
        super()._maybe_log_save_evaluate(loss, norm, model, trial, *more, **keywords)
        if context.run and context.run.is_save_called_for(number):
            self._save_checkpoint(model, trial)
            self.callback_handler.on_save(self.args, self.state, self.control)
        if context.run:
            context.run.leave_if_stopped()

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        _save_step(super()._save_checkpoint.__func__, self, *arguments, **keywords)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if context_of(self).draft is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _finish_current_push(self) -> None:
        super()._finish_current_push()
        if self.args.should_save:
            shutil.rmtree(Path(self.args.output_dir, announcing.PUSHING_NAME), ignore_errors=True)


def _save_step(
    method: Callable[..., None],
    trainer: Any,
    model: Any,
    trial: Any = None,
    *more: Any,
    **keywords: Any,
) -> None:
    context = context_of(trainer)
    save = functools.partial(method, trainer, model, trial, *more, **keywords)
    if context.draft is not None:
        save()
        return
    path = f"{internals.output_directory(trainer, trial)}/{PREFIX}{trainer.state.global_step}"
    if reason := _unsupported_set_up(trainer):
        warn_of_fallback("transformers", reason)
        if trainer.args.process_index == 0:
            tc.remove(path)  # Its manifest would hide what is saved beside it.
        save()
        return
    with contextlib.ExitStack() as opened:
        run = context.run or opened.enter_context(_running(trainer, trial, is_resuming=True))
        opened.enter_context(run.stalling())
        if context.after_commit or (context.saving and not context.saving._succeeds()):
            trainer.wait_for_checkpoint()
        saving.write_step(trainer, run, save)
        if trainer.args.push_to_hub:
            announcing.announce_later(trainer, lambda: announcing.push(trainer, Path(path)))
        is_awaited = saving.has_shards(trainer) and may_use_files_at_once(trainer)
        # The job may be about to be killed, and an outside caller expects a whole directory.
        if is_awaited or trainer.control.should_training_stop or not trainer.is_in_train:
            trainer.wait_for_checkpoint()


def _save_step_around_subclass(
    method: Callable[..., None], trainer: Any, *arguments: Any, **keywords: Any
) -> None:
    """A subclass's files become part of the step, unless it must wait for shards to commit."""
    if saving.has_shards(trainer) or _unsupported_set_up(trainer):
        method(trainer, *arguments, **keywords)
    else:
        _save_step(method, trainer, *arguments, **keywords)


@contextlib.contextmanager
def _running(trainer: Any, trial: Any, *, is_resuming: bool) -> Iterator[LibraryRun]:
    arguments, context = trainer.args, context_of(trainer)
    has_own_answer = getattr(arguments, "enable_jit_checkpoint", False) or not is_sigterm_fatal()
    options = {
        "local": arguments.world_size == 1,
        "expose_assets": True,
        "take_over": _STOCK_FILES,
        "overwrite": getattr(arguments, "overwrite_output_dir", False),
        "save_on_sigterm": not has_own_answer and _makes_checkpoints(trainer),
        **{name: it for name, it in trainer.checkpoint_options.items() if name != "strict"},
    }
    options["overwrite"] &= not is_resuming
    if metric := arguments.metric_for_best_model:
        options["metric"] = metric if metric.startswith("eval_") else f"eval_{metric}"
        options["mode"] = "max" if arguments.greater_is_better else "min"
    directory = internals.output_directory(trainer, trial)
    if arguments.push_to_hub and "://" in directory:
        raise tc.UnsupportedError(f"push_to_hub needs an output_dir on a disk, not {directory!r}")
    try:
        with LibraryRun(directory, PREFIX, STATE_NAME, options) as context.run:
            try:
                yield context.run
            finally:
                trainer.wait_for_checkpoint()
    finally:
        context.run = context.loader = None


def _makes_checkpoints(trainer: Any) -> bool:
    is_paced = trainer.checkpoint_options.get("overhead") is not None
    return is_paced or trainer.args.save_strategy != "no"


def _unsupported_set_up(trainer: Any) -> str | None:
    model = bare_model(trainer)
    is_wrapped_by_peft = hasattr(model, "get_base_model")
    plugin = trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin
    if plugin and (name := _deepspeed.unsupported(plugin.deepspeed_config, model)):
        return f"{name} is not supported"
    set_ups = {
        "a subclass's own saving under DeepSpeed": trainer.is_deepspeed_enabled
        and has_own(trainer, *SAVING),
        "XLA": is_torch_xla_available(),
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
        "FSDP before version 2": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "a subclass's own saving under FSDP": trainer.is_fsdp_enabled and has_own(trainer, *SAVING),
        "save_on_each_node": trainer.args.save_on_each_node,
        "a model that transformers has sharded": internals.is_tensor_parallel(model)
        or getattr(trainer, "is_distributed_loading_by_transformers", False),
        "a model that is offloaded": any(it.is_meta for it in model.parameters())
        and not trainer.is_fsdp_enabled,
        "a quantized model without PEFT": not is_wrapped_by_peft
        and getattr(model, "hf_quantizer", None),
        "an adapter without a PeftModel": not is_wrapped_by_peft and internals.has_adapter(model),
    }
    return next((f"{name} is not supported" for name, it in set_ups.items() if it), None)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers.Trainer, with checkpoints that are atomic and are written in the background."""
