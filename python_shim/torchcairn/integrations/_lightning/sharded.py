"""A .ckpt that is a directory, and the strategies' part in saving and restoring its shards."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torchcairn as tc
from torchcairn._api.drafts import Draft
from torchcairn._api.library_exports import PICKLED, load_lightning_step
from torchcairn._api.library_runs import Step
from torchcairn._state.kinds.modules.zero import SomeWeights
from torchcairn._upstream import lightning_internals as internals
from torchcairn._upstream.patching import replaced
from torchcairn._upstream.torch_files import from_tensor, to_tensor
from torchcairn.integrations import _deepspeed, _first_rank
from torchcairn.integrations._common import (
    Host,
    check_not_saved_over,
    is_reachable,
    warn_of_fallback,
)
from torchcairn.integrations._lightning.loading import check_not_trimmed, is_directory_of_ours
from torchcairn.integrations._lightning.saves import Saves, summary_of

_Path = str | os.PathLike[str]
_BULK = ("state_dict", "optimizer_states")


def split(checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    rest = dict(checkpoint)
    return {name: rest.pop(name) for name in _BULK if name in rest}, rest


def describe(draft: Draft, bulk: dict[str, Any], rest: dict[str, Any], *, is_first: bool) -> None:
    """For a directory. The first rank's `rest` counts, as in Lightning."""
    draft.state = bulk | ({PICKLED: to_tensor(rest)} if is_first else {})
    draft.metadata = summary_of(rest) | {"entries": [*bulk, PICKLED]}


class ShardedSaving(Host):
    """What the Trainer's strategy and Fabric's share. All ranks make the same calls."""

    def __init__(
        self, *arguments: Any, checkpoint_options: Mapping[str, Any] | None = None, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._saves = Saves(checkpoint_options or {})

    def wait_for_checkpoint(self) -> None:
        """Returns once the last checkpoint is durable, or raises why it is not."""
        self._saves.wait()
        _first_rank.wait()

    def _saves_shards_to(self, path: _Path) -> bool:
        reason = None if is_reachable(os.fspath(path)) else "this kind of URL is not supported"
        if not internals.wants_shards(self):
            reason = "save_distributed_checkpoint=False asks for one file"
        if reason:
            warn_of_fallback("Lightning", reason)
            self._saves.wait()
            if self.global_rank == 0 and Path(path).is_dir():
                tc.remove(path)
            self.barrier()
        return not reason

    def _save(self, path: _Path, shards: dict[str, Any], rest: dict[str, Any]) -> None:
        draft, first = Draft(), self.broadcast(os.fspath(path))
        describe(draft, shards, rest, is_first=self.global_rank == 0)
        if self.global_rank == 0:
            self._saves.make_way_for_directory(first)
        self._saves.start(first, draft, is_file=False, local=False)

    def _step_at(self, given: _Path) -> Step | None:
        """None if Lightning has to read the checkpoint itself."""
        self.wait_for_checkpoint()
        path = self.broadcast(os.fspath(given))
        if self._saves.found is not None and not self._saves.found.metadata["is_file"]:
            return self._saves.found
        if not is_directory_of_ours(path):
            return None
        check_not_saved_over(path, "*.distcp", "meta.pt")
        if self.is_resuming:
            check_not_trimmed(path)
        return Step.at(path, local=False)

    def _rest_of(self, step: Step, skipped: list[str], weights_only: bool | None) -> Any:
        if PICKLED not in step.entries:
            others = [name for name in step.entries if name not in skipped]
            return load_lightning_step(step.origin, select=others) if others else {}
        rest: tc.Value[Any] = tc.Value(None)
        step.restore({PICKLED: rest})
        return from_tensor(rest.value, weights_only)


class TrainersShardedSaving(ShardedSaving):
    @property
    def is_resuming(self) -> bool:
        return bool(self.optimizers)

    def _restore_shards(self, step: Step, weights_only: bool | None) -> Any:
        shards = {"state_dict": self.model}
        if self.is_resuming and "optimizer_states" in step.entries:
            shards["optimizer_states"] = list(self.optimizers)
        step.restore(
            shards, strict=self.lightning_module.strict_loading is not False
        ).expect_partial()
        return self._rest_of(step, list(_BULK), weights_only)

    def remove_checkpoint(self, filepath: _Path) -> None:
        if self.global_rank == 0:
            self._saves.remove(os.fspath(filepath))

    def teardown(self) -> None:
        try:
            self._saves.close()
            _first_rank.wait()
        finally:
            super().teardown()


class _ZeroSaving(TrainersShardedSaving):
    """What a DeepSpeedStrategy becomes beside a CheckpointIO."""

    @property
    def is_resuming(self) -> bool:
        return bool(self.lightning_module.trainer.state.fn == "fit")

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None or not self._saves_shards_to(filepath):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        bulk, rest = split(checkpoint)
        shards: dict[str, Any] = {"state_dict": self.model}
        if self.exclude_frozen_parameters:
            weights = self.lightning_module.state_dict(keep_vars=True)
            frozen = {id(it) for it in self.model.parameters() if not it.requires_grad}
            kept = {name: it for name, it in weights.items() if id(it) not in frozen}
            shards["state_dict"] = SomeWeights(self.model, kept)
        if "optimizer_states" in bulk:
            shards["optimizer_states"] = list(self.optimizers)
        with replaced(self.model, "micro_steps", 0):  # An epoch may end inside an accumulation.
            self._save(filepath, shards, rest)

    def load_checkpoint(self, checkpoint_path: _Path, *arguments: Any, **keywords: Any) -> Any:
        if (step := self._step_at(checkpoint_path)) is not None:
            return self._restore_shards(step, keywords.get("weights_only"))
        with _deepspeed.loading_at_any_size(self.model):
            return super().load_checkpoint(checkpoint_path, *arguments, **keywords)


def adopt(strategy: Any, saves: Saves) -> None:
    """Some strategies pass over their plug-in. DeepSpeed's is changed, and the others warn."""
    names = {it.__name__ for it in type(strategy).__mro__}
    for name in names & {"FSDPStrategy", "ModelParallelStrategy"}:
        warn_of_fallback("Lightning", f"{name} does not work with CheckpointIO")
    if "DeepSpeedStrategy" not in names:
        return
    obstacle = _deepspeed.unsupported(strategy.config, strategy.lightning_module)
    if obstacle or strategy.load_full_weights:
        warn_of_fallback("Lightning", f"{obstacle or 'load_full_weights'} is not supported")
    else:
        internals.insert_base(strategy, _ZeroSaving)
        strategy._saves = saves
