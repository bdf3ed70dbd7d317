"""`Trainer(plugins=CheckpointIO())`, for lightning, pytorch_lightning and Fabric."""

import functools
import os
from pathlib import Path
from typing import Any, TypeVar

import torch

import torchcairn as tc
from torchcairn._api.drafts import Draft
from torchcairn._upstream import lightning_internals as internals
from torchcairn._upstream.omegaconf_parts import PartsCutLoose
from torchcairn._upstream.patching import replaced
from torchcairn._upstream.torch_files import pickled
from torchcairn.integrations import _first_rank
from torchcairn.integrations._common import is_reachable, warn_of_fallback
from torchcairn.integrations._lightning.loading import load
from torchcairn.integrations._lightning.saves import Saves, summary_of
from torchcairn.integrations._lightning.sharded import (
    ShardedSaving,
    TrainersShardedSaving,
    describe,
    split,
)
from torchcairn.integrations._lightning.trainer import attach_to_trainers

__all__ = [
    "CheckpointIO",
    "FabricModelParallelStrategy",
    "ModelParallelMixin",
    "ModelParallelStrategy",
    "load_from_checkpoint",
]

_Module = TypeVar("_Module")
_Path = str | os.PathLike[str]


_FabricStrategy: Any = internals.fabrics[0].strategies.ModelParallelStrategy
_TrainerStrategy: Any = internals.pytorch.strategies.ModelParallelStrategy


attach_to_trainers()


class CheckpointIO(*(it.plugins.CheckpointIO for it in internals.fabrics)):  # type: ignore[misc]
    """Saves in the background for a ModelCheckpoint. docs/guides/trainers.md has the options."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        attach_to_trainers()
        self._saves = Saves(options)
        self._stock = internals.fabrics[0].plugins.TorchCheckpointIO()

    def save_checkpoint(self, checkpoint: Any, path: _Path, storage_options: Any = None) -> None:
        path = os.fspath(path)
        if storage_options is not None:
            raise TypeError("storage_options are not supported. Give CheckpointIO() its options")
        if not is_reachable(path):
            warn_of_fallback("Lightning", f"{path.split('://')[0]}:// is not supported")
            self._stock.save_checkpoint(checkpoint, path)
            return
        draft = Draft()
        draft.metadata = summary_of(checkpoint)
        if self._saves.is_for_files:
            draft.add_torch_file(Path(path).name, *pickled(checkpoint, PartsCutLoose()))
        else:
            describe(draft, *split(checkpoint), is_first=True)
            self._saves.make_way_for_directory(path)
        self._saves.start(path, draft, is_file=self._saves.is_for_files, local=True)

    def load_checkpoint(
        self, path: _Path, map_location: Any = lambda it, _: it, **keywords: Any
    ) -> Any:
        self.wait()
        return load(path, map_location, **keywords)

    def remove_checkpoint(self, path: _Path) -> None:
        if is_reachable(os.fspath(path)):
            self._saves.remove(os.fspath(path))
        else:
            self._stock.remove_checkpoint(path)

    def wait(self) -> None:
        """Returns once the last checkpoint is durable. On rank 0 it raises why it is not."""
        self._saves.wait()
        _first_rank.wait()

    def teardown(self) -> None:
        self._saves.close()
        _first_rank.wait()


def load_from_checkpoint(
    cls: type[_Module], checkpoint_path: _Path, *arguments: Any, **keywords: Any
) -> _Module:
    """`cls.load_from_checkpoint(checkpoint_path, ...)`, verified, and of a sharded checkpoint too.

    It also takes the weights of a child that was compiled, into one that is not.
    """
    module_class: Any = cls
    load_state_dict = getattr(cls, "load_state_dict", None)

    def load_weights(module: Any, weights: Any, *more: Any, **options: Any) -> Any:
        live = (
            {_uncompiled(name): name for name in module.state_dict()}
            if isinstance(module, torch.nn.Module)
            else {}
        )
        for name in [it for it in weights if live.get(_uncompiled(it), it) != it] if live else ():
            weights[live[_uncompiled(name)]] = weights.pop(name)
        return load_state_dict(module, weights, *more, **options)  # type: ignore[misc]

    _first_rank.wait()
    with internals.loading_by(
        cls, functools.partial(load, skipped="optimizer_states"), load_weights
    ):
        module: _Module = module_class.load_from_checkpoint(checkpoint_path, *arguments, **keywords)
    return module


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


class ModelParallelMixin(TrainersShardedSaving):
    """Put it before a ModelParallelStrategy of the Trainer. Each rank saves its own shards."""

    def lightning_module_state_dict(self) -> Any:
        if not internals.wants_shards(self):
            return super().lightning_module_state_dict()
        from torch.distributed.checkpoint.state_dict import get_model_state_dict  # noqa: PLC0415

        return get_model_state_dict(self.model)  # Lightning would copy it to the CPU first.

    def optimizer_state(self, optimizer: Any) -> Any:
        if not internals.wants_shards(self):
            return super().optimizer_state(optimizer)
        return optimizer.state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("storage_options are not supported. Pass checkpoint_options")
        host: Any = super()
        if not self._saves_shards_to(filepath):
            if "optimizer_states" in checkpoint and internals.wants_shards(self):
                checkpoint["optimizer_states"] = list(map(host.optimizer_state, self.optimizers))
            with replaced(self._saves, "step", None):
                host.save_checkpoint(checkpoint, filepath)
            return
        self._save(filepath, *split(checkpoint))

    def load_checkpoint(self, checkpoint_path: _Path, *arguments: Any, **keywords: Any) -> Any:
        if (step := self._step_at(checkpoint_path)) is None:
            return super().load_checkpoint(Path(checkpoint_path), *arguments, **keywords)
        return self._restore_shards(step, keywords.get("weights_only"))


class ModelParallelStrategy(ModelParallelMixin, _TrainerStrategy):
    """Lightning's strategy for FSDP2 and tensor parallelism, with torchcairn's checkpoints."""


def _is_sharded_kind(thing: object) -> bool:
    return isinstance(thing, torch.nn.Module | torch.optim.Optimizer)


class FabricModelParallelStrategy(ShardedSaving, _FabricStrategy):
    """Fabric's strategy for FSDP2 and tensor parallelism, with torchcairn's checkpoints."""

    is_resuming = False

    def save_checkpoint(
        self, path: _Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        # Lightning refuses storage_options, and gathers the shards for a filter.
        if storage_options is not None or filter is not None or not self._saves_shards_to(path):
            super().save_checkpoint(path, state, storage_options, filter)
            return
        shards = {name: it for name, it in state.items() if _is_sharded_kind(it)}
        rest = {
            name: it.state_dict() if hasattr(it, "load_state_dict") else it
            for name, it in state.items()
            if name not in shards
        }
        self._save(path, shards, rest)

    def load_checkpoint(
        self, path: _Path, state: Any = None, strict: bool = True, **keywords: Any
    ) -> Any:
        if (step := self._step_at(path)) is None or not isinstance(state, dict) or not state:
            return super().load_checkpoint(path, state, strict, **keywords)
        shards = {
            name: it for name, it in state.items() if _is_sharded_kind(it) and name in step.entries
        }
        sharded = [key.split(".")[0] for key, it in tc.inspect(path).tensors.items() if it.layout]
        rest: dict[str, Any] = self._rest_of(
            step, [*shards, *sharded], keywords.get("weights_only")
        )
        if strict and (missing := [name for name in state if name not in shards.keys() | rest]):
            raise tc.MismatchError(
                f"{step.origin!r} lacks {missing}. Pass strict=False to do without"
            )
        if shards:
            step.restore(shards, strict=strict).expect_partial()
        for name in state.keys() & rest.keys():
            if hasattr(state[name], "load_state_dict"):
                state[name].load_state_dict(rest.pop(name))
            else:
                state[name] = rest.pop(name)
        return rest
