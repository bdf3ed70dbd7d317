"""`from torchcairn.integrations.transformers import Trainer`, in place of transformers' own."""

import contextlib
import copy
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import transformers
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

import torchcairn as tc
from torchcairn.integrations import _pretrained
from torchcairn.integrations._common import (
    Host,
    check_not_saved_over,
    logger,
    staging_for,
    warn_of_fallback,
)

__all__ = ["Trainer", "TrainerMixin"]

_PREFIX = "checkpoint-"
_STATE_NAME = "trainer_state.json"  # transformers writes it last.
_STOCK_FILES = (
    *("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*", "adapter_model.*"),
    *(
        "optimizer.pt",
        "optimizer.bin",
        "optimizer_0",
        "scheduler.pt",
        "scaler.pt",
        "rng_state*.pth",
    ),
)
# A subclass that has one of these keeps its model in a form of its own.
_FORMAT_METHODS = ("save_model", "_save", "_save_optimizer_and_scheduler")


class TrainerMixin(Host):
    """Put it first: `class MyTrainer(TrainerMixin, Seq2SeqTrainer)`."""

    state: Any
    checkpoint_options: Mapping[str, Any] = MappingProxyType({})  # For torchcairn.save_async().
    _staged: Path | None = None  # Where the checkpoint's small files go, while it is being made.
    _save_in_flight: tc.SaveHandle | None = None
    _after_commit: tuple[Callable[[], object], ...] = ()
    _processor_files: dict[str, bytes] | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        resume_from_checkpoint = self._checkpoint_to_resume(resume_from_checkpoint)
        self._processor_files = None
        try:
            with self._announcing_after_commit():
                return super().train(resume_from_checkpoint, *arguments, **keywords)
        finally:
            self.wait_for_checkpoint()

    def wait_for_checkpoint(self) -> None:
        """Returns once the last checkpoint is durable and announced, or raises why it is not."""
        save, self._save_in_flight = self._save_in_flight, None
        announcements, self._after_commit = self._after_commit, ()
        if save is not None:
            save.wait()
        for announce in announcements:
            announce()

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        # Every release logs this just before it deletes checkpoints and calls on_train_end.
        if "train_runtime" in logs:
            self._wait_on_all_ranks()
        super().log(logs, *arguments, **keywords)

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        if self._save_in_flight is not None and self._save_in_flight.done():
            self.wait_for_checkpoint()
        super()._maybe_log_save_evaluate(*arguments, **keywords)

    def _wait_on_all_ranks(self) -> None:
        self.wait_for_checkpoint()
        self.accelerator.wait_for_everyone()  # Only the first has waited for the pruning.

    # Saving. The Trainer makes its checkpoint as ever, but in another place and without the bulk.

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **keywords: Any) -> None:
        self.wait_for_checkpoint()
        path = Path(self._get_output_dir(trial=trial), f"{_PREFIX}{self.state.global_step}")
        is_first = self.args.process_index == 0
        if reason := self._unsupported_set_up():
            warn_of_fallback("transformers", reason)
            if is_first:
                tc.remove(path)  # Its manifest would hide what is saved beside it.
            super()._save_checkpoint(model, trial, *arguments, **keywords)
            return
        path.mkdir(parents=True, exist_ok=True)
        with staging_for(path, is_first, self.accelerator.wait_for_everyone) as staged:
            self._staged = staged
            try:
                super()._save_checkpoint(model, trial, *arguments, **keywords)
            finally:
                self._staged = None
            if self.state.best_model_checkpoint == str(staged):
                self.state.best_model_checkpoint = os.path.join(  # noqa: PTH118 - As it is spelt.
                    self._get_output_dir(trial=trial), path.name
                )
                if is_first:
                    self.state.save_to_json(str(staged / _STATE_NAME))
            self._start_save(path, staged)
        # The job may be about to be killed, and a caller from outside expects a finished directory.
        if self.control.should_training_stop or not self.is_in_train:
            self.wait_for_checkpoint()

    def _start_save(self, path: Path, staged: Path) -> None:
        state, files = _pretrained.state_to_save(self._bare_model())
        if not self.args.save_only_model:
            state |= {**self._optimization(), "rng": tc.RNG(resize="keep")}
        options = {
            "metadata": self._summary(list(state)),
            "assets": {"": staged},
            "expose_assets": True,
            "safetensors": files,
            "inference": "model" if "model" in state else None,
            "take_over": _STOCK_FILES,
            "local": self.args.world_size == 1,
        }
        save = tc.save_async(path, state, **{**options, **self.checkpoint_options})
        self._save_in_flight = save
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        self._series(path.parent).prune(
            path, keep=limit if limit and limit > 0 else None, spare=best or (), after=save
        )
        if self.args.push_to_hub:
            self._announce_later(lambda: self._push_from_checkpoint(str(path)))

    def _summary(self, entries: list[str]) -> dict[str, Any]:
        """`torchcairn ls` shows the metrics."""
        step, metric = self.state.global_step, self.args.metric_for_best_model
        metrics = {
            name: float(value)
            for logs in self.state.log_history[-2:]
            if logs.get("step") == step
            for name, value in logs.items()
            if isinstance(value, float) and not name.endswith(("_runtime", "_per_second"))
        }
        summary = {"entries": entries, "step": step, "metrics": metrics}
        if metric:
            summary["metric"] = metric if metric.startswith("eval_") else f"eval_{metric}"
            summary["mode"] = "max" if self.args.greater_is_better else "min"
        return summary

    def _get_output_dir(self, trial: Any) -> Any:
        return super()._get_output_dir(trial) if self._staged is None else str(self._staged.parent)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        if self._staged is None or output_dir != str(self._staged):
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            _pretrained.write_configuration(self._bare_model(), self._staged)
            torch.save(self.args, self._staged / "training_args.bin")
            for name, contents in self._files_of_processor().items():
                (self._staged / name).parent.mkdir(parents=True, exist_ok=True)
                (self._staged / name).write_bytes(contents)

    def _files_of_processor(self) -> dict[str, bytes]:
        """Once for each train(), since a tokenizer takes longer to write than a snapshot."""
        if self._processor_files is None:
            processor = self.processing_class
            if processor is None:
                processor = getattr(self.data_collator, "tokenizer", None)
            with tempfile.TemporaryDirectory() as folder:
                if processor is not None:
                    processor.save_pretrained(folder)
                files = [it for it in Path(folder).rglob("*") if it.is_file()]
                self._processor_files = {
                    str(it.relative_to(folder)): it.read_bytes() for it in files
                }
        return self._processor_files

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._staged is None:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if self._staged is None:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self._staged is None:
            super()._save_rng_state(output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staged is None:
            super()._push_from_checkpoint(checkpoint_folder)

    # Announcing.

    @contextlib.contextmanager
    def _announcing_after_commit(self) -> Iterator[None]:
        handler = self.callback_handler
        announce = handler.on_save

        def on_save(args: Any, state: Any, control: Any) -> Any:
            if self._save_in_flight is None or not all(map(_may_hear_late, handler.callbacks)):
                self.wait_for_checkpoint()
                return announce(args, state, control)
            control.should_save = False
            self._announce_later(lambda: announce(args, self.state, copy.copy(self.control)))
            return control

        handler.on_save = on_save
        try:
            yield
        finally:
            del handler.on_save

    def _announce_later(self, announce: Callable[[], object]) -> None:
        saved = copy.copy(self.state)
        saved.log_history = list(saved.log_history)

        def announce_as_of_then() -> None:
            live, self.state = self.state, saved
            try:
                announce()
            finally:
                self.state = live

        self._after_commit += (announce_as_of_then,)

    # Resuming.

    def _checkpoint_to_resume(self, wanted: Any) -> Any:
        if not wanted or (wanted is True and self._unsupported_set_up()):
            return wanted
        if wanted is True:
            path = self._series(self.args.output_dir).latest()
            if path is None:
                raise ValueError(f"{self.args.output_dir!r} holds no finished checkpoint to resume")
        else:
            path = os.fspath(wanted)
            series = self._series(Path(path).parent)
            # Scripts pass what get_last_checkpoint() finds, and that goes by names alone.
            for last in series.entries()[-1:]:
                if last.standing == "unfinished" and Path(last.path) == Path(path):
                    path = series.latest() or path
        if tc.standing(path) == "committed":
            check_not_saved_over(path, "optimizer.pt", "rng_state*.pth")
            tc.expose(path)
            if self.args.process_index == 0:
                _check_state_file(path)
            self.accelerator.wait_for_everyone()
        elif tc.standing(path, marker=_STATE_NAME) == "unfinished":
            raise ValueError(f"{path!r} is no finished checkpoint. Resume from an earlier one")
        return path

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if _entries_of(resume_from_checkpoint) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._restore_model(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._wait_on_all_ranks()
        if _entries_of(self.state.best_model_checkpoint) is None:
            super()._load_best_model()
        else:
            self._restore_model(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or (entries := _entries_of(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        elif "optimizer" not in entries:
            logger.warning("%r holds only the model, so the optimizer starts afresh", checkpoint)
        else:
            wanted = [name for name in self._optimization() if name in entries]
            # Slots are found by the keys of their parameters.
            state = _pretrained.state_to_restore(self._bare_model()) | self._optimization()
            self._restore(checkpoint, state, wanted)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or (entries := _entries_of(checkpoint)) is None:
            super()._load_rng_state(checkpoint)
        elif "rng" in entries:
            self._restore(checkpoint, {"rng": tc.RNG(resize="keep")}, ["rng"])

    def _restore_model(self, path: str) -> None:
        state = _pretrained.state_to_restore(self._bare_model())
        self._restore(path, state, list(state))

    def _restore(self, path: str, state: dict[str, Any], keys: list[str]) -> None:
        tc.restore(path, state, select=keys, cast=True, local=self.args.world_size == 1)

    # What both need.

    def _bare_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _optimization(self) -> dict[str, Any]:
        scaler = getattr(self.accelerator, "scaler", None)
        parts = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler, "scaler": scaler}
        return {name: it for name, it in parts.items() if it is not None}

    def _series(self, directory: Any) -> tc.Series:
        return tc.Series(directory, _PREFIX, marker=_STATE_NAME, local=self.args.world_size == 1)

    def _unsupported_set_up(self) -> str | None:
        model = self._bare_model()
        is_wrapped_by_peft = hasattr(model, "get_base_model")
        set_ups = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "XLA": is_torch_xla_available(),
            "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
            "FSDP before version 2": self.is_fsdp_enabled and not self.accelerator.is_fsdp2,
            "save_on_each_node": self.args.save_on_each_node,
            "a model that transformers has sharded": getattr(model, "_tp_size", None)
            or getattr(self, "is_distributed_loading_by_transformers", False),
            "a model that is offloaded": any(it.is_meta for it in model.parameters())
            and not self.is_fsdp_enabled,
            "a quantized model without PEFT": not is_wrapped_by_peft
            and getattr(model, "hf_quantizer", None),
            "an adapter without a PeftModel": not is_wrapped_by_peft
            and getattr(model, "_hf_peft_config_loaded", False),
        }
        for cls in set(type(self).__mro__) - {TrainerMixin, transformers.Trainer}:
            set_ups |= {f"{cls.__name__}.{it}": it in vars(cls) for it in _FORMAT_METHODS}
        return next((f"{name} is not supported" for name, it in set_ups.items() if it), None)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers.Trainer, with checkpoints that are atomic and are written in the background."""


def _entries_of(checkpoint: str) -> list[str] | None:
    """The keys at the top of a checkpoint. None if it is for transformers to read."""
    if tc.standing(checkpoint) != "committed":
        return None
    metadata = tc.inspect(checkpoint).metadata
    if not isinstance(metadata, dict) or "entries" not in metadata:
        raise tc.MismatchError(f"no Trainer wrote {checkpoint!r}. Use torchcairn.restore()")
    return list(metadata["entries"])


def _check_state_file(checkpoint: str) -> None:
    """The Trainer reads a copy, which no checksum covers."""
    file = Path(checkpoint, _STATE_NAME)
    if not file.exists() or file.read_bytes() == tc.load_asset(checkpoint, _STATE_NAME):
        return
    try:
        json.loads(file.read_bytes())
    except ValueError:
        logger.warning("%r is damaged, and is replaced by the original", str(file))
        file.unlink()
        tc.expose(checkpoint)
    else:
        logger.warning("%r has been edited. To resume as it was saved, delete it", str(file))


def _may_hear_late(callback: Any) -> bool:
    """Others may look at the model, steer the training or meet the other ranks in on_save."""
    module = getattr(callback.on_save, "__module__", None) or ""
    return bool(getattr(callback, "reads_only_files", module.startswith("transformers.")))
