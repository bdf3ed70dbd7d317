"""`Trainer(plugins=CheckpointIO())`, for lightning, pytorch_lightning and Fabric."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

import torchcairn as tc
from torchcairn._api.drafts import Draft
from torchcairn._api.library_exports import PICKLED, load_lightning_step
from torchcairn._api.library_runs import Step
from torchcairn._state.kinds.modules.zero import SomeWeights
from torchcairn._upstream.patching import replaced
from torchcairn._upstream.torch_files import (
    from_tensor,
    load_verified,
    pickled,
    plain_data_allowed,
    to_tensor,
)
from torchcairn.integrations import _deepspeed, _first_rank
from torchcairn.integrations._common import (
    Host,
    check_not_saved_over,
    is_reachable,
    logger,
    warn_of_fallback,
)
from torchcairn.integrations._lightning.saves import Saves, summary_of
from torchcairn.integrations._lightning.trainer import attach_to
from torchcairn.integrations._omegaconf import PartsCutLoose

__all__ = [
    "CheckpointIO",
    "FabricModelParallelStrategy",
    "ModelParallelMixin",
    "ModelParallelStrategy",
    "load_from_checkpoint",
]

_Module = TypeVar("_Module")
_Path = str | os.PathLike[str]
_BULK = ("state_dict", "optimizer_states")

# Each distribution has base classes of its own. The one that the program has imported comes first.
_PACKAGES = {
    "lightning": ("lightning.pytorch", "lightning.fabric"),
    "pytorch_lightning": ("pytorch_lightning", "lightning_fabric"),
}
_INSTALLED = sorted(
    filter(importlib.util.find_spec, _PACKAGES), key=lambda it: it not in sys.modules
)
if not _INSTALLED:
    raise ModuleNotFoundError("this integration needs Lightning: pip install lightning")
_pytorch: Any = importlib.import_module(_PACKAGES[_INSTALLED[0]][0])
_fabrics: list[Any] = [importlib.import_module(_PACKAGES[name][1]) for name in _INSTALLED]
_cloud_io: Any = _fabrics[0].utilities.cloud_io
_FabricStrategy: Any = _fabrics[0].strategies.ModelParallelStrategy
_TrainerStrategy: Any = _pytorch.strategies.ModelParallelStrategy


def _attach_to_trainers() -> None:
    for package, _ in _PACKAGES.values():
        if package in sys.modules:
            attach_to(package)


_attach_to_trainers()


def _is_directory_of_ours(path: str) -> bool:
    """A sharded checkpoint, or one of format version 1."""
    return (
        is_reachable(path)
        and not _cloud_io.get_filesystem(path).isfile(path)
        and tc.standing(path) in ("committed", "unfinished")
    )


def _check_not_trimmed(path: str) -> None:
    if trimmed := tc.inspect(path).trimmed:
        raise tc.MismatchError(
            f"{path!r} cannot be resumed, since {trimmed[0]!r} has been trimmed from it. Resume "
            "from a step that is whole, or take its weights with load_from_checkpoint"
        )


@dataclass
class _Unresumable:
    """In the place of the optimizers' states, which Lightning goes through only to resume."""

    path: str

    def __iter__(self) -> Iterator[Any]:
        _check_not_trimmed(self.path)
        return iter(())


def _load(source: Any, map_location: Any = None, *, skipped: str = "", **keywords: Any) -> Any:
    """As Lightning's own, but verified."""
    if not isinstance(source, str | os.PathLike) or os.fspath(source).startswith("http"):
        return _cloud_io._load(source, map_location, **keywords)
    path = os.fspath(source)
    if Path(f"{path}.replaced").exists() and tc.standing(path) in ("absent", "unfinished"):
        logger.warning("%r was being replaced, so the old one is loaded", path)
        path += ".replaced"
    system = _cloud_io.get_filesystem(path)
    system.invalidate_cache()
    if not _is_directory_of_ours(path):
        with system.open(path, "rb") as file, plain_data_allowed():
            return load_verified(
                file, path, lambda *given: _cloud_io._load(*given, **keywords), map_location
            )
    check_not_saved_over(path, "*.distcp", "meta.pt")
    info = tc.inspect(path)
    has_it = any(key.startswith(f"{skipped}.") for key in (*info.tensors, *info.values))
    device = map_location if isinstance(map_location, str | torch.device) else None
    checkpoint = load_lightning_step(path, device=device, exclude=[skipped] * has_it, **keywords)
    if info.trimmed and "pytorch-lightning_version" in checkpoint:
        checkpoint["optimizer_states"] = _Unresumable(path)
    return checkpoint


def _split(checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    rest = dict(checkpoint)
    return {name: rest.pop(name) for name in _BULK if name in rest}, rest


def _describe(draft: Draft, bulk: dict[str, Any], rest: dict[str, Any], *, is_first: bool) -> None:
    """For a directory. The first rank's `rest` counts, as in Lightning."""
    draft.state = bulk | ({PICKLED: to_tensor(rest)} if is_first else {})
    draft.metadata = summary_of(rest) | {"entries": [*bulk, PICKLED]}


class CheckpointIO(*(it.plugins.CheckpointIO for it in _fabrics)):  # type: ignore[misc]
    """Saves a ModelCheckpoint's files in the background. docs/guides/trainers.md has the options."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        _attach_to_trainers()
        self._saves = Saves(options)
        self._stock = _fabrics[0].plugins.TorchCheckpointIO()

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
            _describe(draft, *_split(checkpoint), is_first=True)
            self._saves.make_way_for_directory(path)
        self._saves.start(path, draft, is_file=self._saves.is_for_files, local=True)

    def load_checkpoint(
        self, path: _Path, map_location: Any = lambda it, _: it, **keywords: Any
    ) -> Any:
        self.wait()
        return _load(path, map_location, **keywords)

    def remove_checkpoint(self, path: _Path) -> None:
        if is_reachable(os.fspath(path)):
            self._saves.remove(os.fspath(path))
        else:
            self._stock.remove_checkpoint(path)

    def _adopt(self, strategy: Any) -> str | None:
        """A DeepSpeedStrategy passes over its plug-in. Returns what keeps it from being changed."""
        if name := _deepspeed.unsupported(strategy.config, strategy.lightning_module):
            return name
        if strategy.load_full_weights:
            return "load_full_weights"
        cls = type(strategy)
        first = type(cls.__name__, (cls,), {})  # Python takes a class's layout from its first base.
        strategy.__class__ = type(cls.__name__, (first, _ZeroSaving, cls), {})
        strategy._saves = self._saves
        return None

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

    def load(*given: Any, **options: Any) -> Any:
        return _load(*given, skipped="optimizer_states", **options)

    _first_rank.wait()
    with contextlib.ExitStack() as patches:
        patches.enter_context(replaced(cls, "load_state_dict", load_weights))
        for saving in filter(
            None, (sys.modules.get(f"{it}.core.saving") for it, _ in _PACKAGES.values())
        ):
            patches.enter_context(replaced(saving, "pl_load", load))
        module: _Module = module_class.load_from_checkpoint(checkpoint_path, *arguments, **keywords)
    return module


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


class _ShardedSaving(Host):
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
        if not self._save_distributed_checkpoint:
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
        _describe(draft, shards, rest, is_first=self.global_rank == 0)
        if self.global_rank == 0:
            self._saves.make_way_for_directory(first)
        self._saves.start(first, draft, is_file=False, local=False)

    def _step_at(self, given: _Path) -> Step | None:
        """None if it is for Lightning to read."""
        self.wait_for_checkpoint()
        path = self.broadcast(os.fspath(given))
        if self._saves.found is not None and not self._saves.found.metadata["is_file"]:
            return self._saves.found
        if not _is_directory_of_ours(path):
            return None
        check_not_saved_over(path, "*.distcp", "meta.pt")
        if self.is_resuming:
            _check_not_trimmed(path)
        return Step.at(path, local=False)

    def _rest_of(self, step: Step, skipped: list[str], weights_only: bool | None) -> Any:
        if PICKLED not in step.entries:
            others = [name for name in step.entries if name not in skipped]
            return load_lightning_step(step.origin, select=others) if others else {}
        rest: tc.Value[Any] = tc.Value(None)
        step.restore({PICKLED: rest})
        return from_tensor(rest.value, weights_only)


class _TrainersShardedSaving(_ShardedSaving):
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


class _ZeroSaving(_TrainersShardedSaving):
    """What a DeepSpeedStrategy becomes beside a CheckpointIO."""

    _save_distributed_checkpoint = True

    @property
    def is_resuming(self) -> bool:
        return bool(self.lightning_module.trainer.state.fn == "fit")

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None or not self._saves_shards_to(filepath):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        bulk, rest = _split(checkpoint)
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


class ModelParallelMixin(_TrainersShardedSaving):
    """Put it before a ModelParallelStrategy of the Trainer. Each rank saves its own shards."""

    def lightning_module_state_dict(self) -> Any:
        if not self._save_distributed_checkpoint:
            return super().lightning_module_state_dict()
        from torch.distributed.checkpoint.state_dict import get_model_state_dict  # noqa: PLC0415

        return get_model_state_dict(self.model)  # Lightning's would copy it to the CPU first.

    def optimizer_state(self, optimizer: Any) -> Any:
        if not self._save_distributed_checkpoint:
            return super().optimizer_state(optimizer)
        return optimizer.state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("storage_options are not supported. Pass checkpoint_options")
        host: Any = super()
        if not self._saves_shards_to(filepath):
            if "optimizer_states" in checkpoint and self._save_distributed_checkpoint:
                checkpoint["optimizer_states"] = list(map(host.optimizer_state, self.optimizers))
            with replaced(self._saves, "step", None):
                host.save_checkpoint(checkpoint, filepath)
            return
        self._save(filepath, *_split(checkpoint))

    def load_checkpoint(self, checkpoint_path: _Path, *arguments: Any, **keywords: Any) -> Any:
        if (step := self._step_at(checkpoint_path)) is None:
            return super().load_checkpoint(Path(checkpoint_path), *arguments, **keywords)
        return self._restore_shards(step, keywords.get("weights_only"))


class ModelParallelStrategy(ModelParallelMixin, _TrainerStrategy):
    """Lightning's strategy for FSDP2 and tensor parallelism, with torchcairn's checkpoints."""


def _is_sharded_kind(thing: object) -> bool:
    return isinstance(thing, torch.nn.Module | torch.optim.Optimizer)


class FabricModelParallelStrategy(_ShardedSaving, _FabricStrategy):
    """The same for Fabric."""

    is_resuming = False

    def save_checkpoint(
        self, path: _Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        # With either of the last two, Lightning refuses or gathers.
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
