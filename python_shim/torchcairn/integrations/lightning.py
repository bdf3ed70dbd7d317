"""`Trainer(plugins=CheckpointIO())`, for lightning, pytorch_lightning and Fabric."""

import importlib
import importlib.util
import inspect
import io
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

import torchcairn as tc
from torchcairn.integrations import _first_rank
from torchcairn.integrations._common import Host, warn_of_fallback
from torchcairn.integrations._lightning_paths import Saves, choose, is_reachable
from torchcairn.integrations._lightning_values import NeedsPickleError, from_plain, to_plain

__all__ = [
    "CheckpointIO",
    "FabricModelParallelStrategy",
    "ModelParallelMixin",
    "ModelParallelStrategy",
    "load_from_checkpoint",
]

_Module = TypeVar("_Module")
_Path = str | os.PathLike[str]

# Each distribution has base classes of its own. The one that the program has imported comes first.
_FABRIC_OF = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_INSTALLED = sorted(
    filter(importlib.util.find_spec, _FABRIC_OF), key=lambda it: it not in sys.modules
)
if not _INSTALLED:
    raise ModuleNotFoundError("this integration needs Lightning: pip install lightning")
_pytorch: Any = importlib.import_module(
    "lightning.pytorch" if _INSTALLED[0] == "lightning" else "pytorch_lightning"
)
_fabrics: list[Any] = [importlib.import_module(_FABRIC_OF[name]) for name in _INSTALLED]
_FabricStrategy: Any = _fabrics[0].strategies.ModelParallelStrategy
_TrainerStrategy: Any = _pytorch.strategies.ModelParallelStrategy


def _rebuilt(loaded: Any) -> Any:
    return from_plain(loaded, _fabrics[0].utilities.AttributeDict)


def _is_for_stock(path: str) -> bool:
    return not is_reachable(path) or tc.standing(path) in ("absent", "foreign")


def _names_in(path: str) -> list[str] | None:
    """The keys at the top of the checkpoint."""
    info = tc.inspect(path)
    names = info.metadata.get("entries") if isinstance(info.metadata, dict) else None
    return names and [name for name in names if name not in info.trimmed]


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


def _summary(checkpoint: Mapping[Any, Any]) -> dict[str, Any]:
    """`torchcairn ls` shows the step and the metrics."""
    summary: dict[str, Any] = {"entries": [str(name) for name in checkpoint], "metrics": {}}
    if isinstance(step := checkpoint.get("global_step"), int):
        summary["step"] = step
    callbacks = checkpoint.get("callbacks")
    for name, state in callbacks.items() if isinstance(callbacks, dict) else ():
        if isinstance(state, dict) and state.get("current_score") is not None:
            summary["metrics"][state["monitor"]] = float(state["current_score"])
            summary.setdefault("metric", state["monitor"])
            summary.setdefault("mode", "max" if "'mode': 'max'" in name else "min")
    return summary


class _Nothing(dict[str, Any]):
    """The Trainer looks for a version, and restores nothing from a checkpoint that is false."""

    def __init__(self) -> None:
        super().__init__({"pytorch-lightning_version": _pytorch.__version__})

    def __bool__(self) -> bool:
        return False


def _is_read_at_once(strategy: Any) -> bool:
    """By a logger that uploads, or by a program that saves when no fit() is there to wait."""
    module = getattr(strategy, "lightning_module", None)
    if module is None:
        return False
    if module._trainer is None or module.trainer.state.status != "running":
        return True
    for each in module.loggers:
        hook = getattr(each, "after_save_checkpoint", None)
        is_built_in = getattr(hook, "__module__", "").startswith((*_FABRIC_OF, "lightning_fabric"))
        if hook is not None and getattr(each, "_log_model", not is_built_in):
            return True
    return False


def _calling_strategy() -> Any:
    """Lightning tells a plug-in nothing of its strategy, though some never ask it to load."""
    caller = sys._getframe(2).f_locals.get("self")
    return caller if hasattr(caller, "checkpoint_io") else None


def _bypasses_plugin(strategy: Any) -> str | None:
    bypassing = ("DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy", "XLAStrategy")
    if isinstance(strategy, ModelParallelMixin):
        return None
    names = (cls.__name__ for cls in type(strategy).__mro__)
    return next((f"{it} does not work with CheckpointIO" for it in names if it in bypassing), None)


class CheckpointIO(*(it.plugins.CheckpointIO for it in _fabrics)):  # type: ignore[misc]
    """Saves in the background. `options` are those of torchcairn.save_async()."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._saves = Saves(options)
        self._stock = _fabrics[0].plugins.TorchCheckpointIO()

    def save_checkpoint(self, checkpoint: Any, path: _Path, storage_options: Any = None) -> None:
        strategy, path = _calling_strategy(), os.fspath(path)
        if storage_options is not None:
            raise TypeError("storage_options are not supported. Give CheckpointIO() its options")
        reason = _bypasses_plugin(strategy)
        if not is_reachable(path):
            reason = f"{path.split('://')[0]}:// is not supported"
        try:
            state = None if reason else to_plain(checkpoint)
        except NeedsPickleError as error:
            reason = str(error)
        if reason:
            warn_of_fallback("Lightning", reason)
            self._saves.save_as_stock(
                path, lambda: self._stock.save_checkpoint(checkpoint, path), is_first=True
            )
            return
        self._saves.make_way(path)
        inference = "state_dict" if "state_dict" in checkpoint else None
        options = {"local": True, "metadata": _summary(checkpoint), "inference": inference}
        self._saves.start(path, state, is_first=True, **options)
        if _is_read_at_once(strategy):
            self._saves.wait()

    def load_checkpoint(self, path: _Path, map_location: Any = None, **keywords: Any) -> Any:
        self._saves.wait()
        path = os.fspath(path)
        chosen = choose(path, _calling_strategy()) if is_reachable(path) else path
        if chosen is None:
            return _Nothing()
        if _is_for_stock(chosen):
            if map_location is not None:
                keywords["map_location"] = map_location
            return self._stock.load_checkpoint(chosen, **keywords)
        device = map_location if isinstance(map_location, str | torch.device) else None
        checkpoint = _rebuilt(tc.load(chosen, device=device))
        if tc.inspect(chosen).trimmed and "pytorch-lightning_version" in checkpoint:
            checkpoint["optimizer_states"] = _Unresumable(chosen)
        return checkpoint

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
        if reason := _bypasses_plugin(_calling_strategy()):
            warn_of_fallback("Lightning", reason)
        self.wait()


def load_from_checkpoint(
    cls: type[_Module], checkpoint_path: _Path, *arguments: Any, **keywords: Any
) -> _Module:
    """`cls.load_from_checkpoint(checkpoint_path, ...)`, for checkpoints of either format."""
    path = os.fspath(checkpoint_path)
    source: Any = (choose(path) or path) if is_reachable(path) else path
    if not _is_for_stock(source):
        names = _names_in(source)
        wanted = names and [name for name in names if name != "optimizer_states"]
        # Lightning builds a module only from a file. This one holds nothing but what was just made.
        file = io.BytesIO()
        torch.save(_rebuilt(tc.load(source, select=wanted)), file)
        file.seek(0)
        source = file
        if "weights_only" in inspect.signature(_pytorch.Trainer.fit).parameters:  # From 2.6.
            keywords["weights_only"] = False
    module: _Module = cls.load_from_checkpoint(source, *arguments, **keywords)  # type: ignore[attr-defined]
    return module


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

    def _save(self, path: str, shards: dict[str, Any], rest: dict[str, Any], stock: Any) -> None:
        """The first rank's path and `rest` count, as in Lightning."""
        is_first, reason = self.global_rank == 0, None
        try:
            plain = to_plain(rest) if is_first else {}
        except NeedsPickleError as error:
            reason = str(error)
        if not self._save_distributed_checkpoint:
            reason = "save_distributed_checkpoint=False asks for one file"
        if is_first and not reason:
            self._saves.make_way(path)
        path, reason = self.broadcast((path, reason))
        if reason:
            warn_of_fallback("Lightning", reason)
            self._saves.save_as_stock(path, lambda: (self.barrier(), stock()), is_first=is_first)
            return
        inference = "state_dict" if "state_dict" in shards else None
        options = {"metadata": _summary(rest | shards), "inference": inference}
        self._saves.start(path, plain | shards, is_first=is_first, **options)
        if _is_read_at_once(self):
            self._saves.wait()

    def _choose(self, path: _Path) -> str | None:
        self._saves.wait()
        chosen: str | None = self.broadcast(choose(os.fspath(path), self))
        return chosen

    def _restore(self, path: str, shards: dict[str, Any], strict: bool, others: list[str]) -> Any:
        """Fills `shards` in place, and returns the entries named in `others`."""
        status = tc.restore(path, shards, select=list(shards), strict=strict, cast=True)
        if status.mismatched:  # As for load_state_dict(), only keys may be missing or unused.
            raise tc.MismatchError(f"{path!r} does not fit the state: {status.reasons}")
        status.drop_pending()
        return _rebuilt(tc.load(path, select=others)) if others else {}


class ModelParallelMixin(_ShardedSaving):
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
        rest = dict(checkpoint)
        shards = {
            name: rest.pop(name) for name in ("state_dict", "optimizer_states") if name in rest
        }
        host: Any = super()

        def stock() -> None:
            if "optimizer_states" in checkpoint and self._save_distributed_checkpoint:
                checkpoint["optimizer_states"] = list(map(host.optimizer_state, self.optimizers))
            host.save_checkpoint(checkpoint, filepath)

        self._save(os.fspath(filepath), shards, rest, stock)

    def load_checkpoint(self, checkpoint_path: _Path, *arguments: Any, **keywords: Any) -> Any:
        path = self._choose(checkpoint_path)
        if path is None:
            return _Nothing()
        if _is_for_stock(path):
            return super().load_checkpoint(Path(path), *arguments, **keywords)
        names = _names_in(path) or []
        shards = {"state_dict": self.model}
        if self.optimizers:
            _check_not_trimmed(path)
        if self.optimizers and "optimizer_states" in names:
            shards["optimizer_states"] = list(self.optimizers)
        others = [name for name in names if name not in ("state_dict", "optimizer_states")]
        return self._restore(path, shards, self.lightning_module.strict_loading, others)

    def remove_checkpoint(self, filepath: _Path) -> None:
        if self.global_rank == 0:
            self._saves.remove(os.fspath(filepath))

    def teardown(self) -> None:
        try:
            self.wait_for_checkpoint()
        finally:
            super().teardown()


class ModelParallelStrategy(ModelParallelMixin, _TrainerStrategy):
    """Lightning's strategy for FSDP2 and tensor parallelism, with torchcairn's checkpoints."""


def _is_sharded_kind(thing: object) -> bool:
    return isinstance(thing, torch.nn.Module | torch.optim.Optimizer)


class FabricModelParallelStrategy(_ShardedSaving, _FabricStrategy):
    """The same for Fabric."""

    def save_checkpoint(
        self, path: _Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        host: Any = super()
        if storage_options is not None or filter is not None:  # It refuses or gathers.
            host.save_checkpoint(path, state, storage_options, filter)
            return
        shards = {name: it for name, it in state.items() if _is_sharded_kind(it)}
        rest = {
            name: it.state_dict() if hasattr(it, "load_state_dict") else it
            for name, it in state.items()
            if name not in shards
        }
        self._save(os.fspath(path), shards, rest, lambda: host.save_checkpoint(path, state))

    def load_checkpoint(
        self, path: _Path, state: Any = None, strict: bool = True, **keywords: Any
    ) -> Any:
        chosen = self._choose(path) or os.fspath(path)
        if _is_for_stock(chosen) or not isinstance(state, dict) or not state:
            return super().load_checkpoint(chosen, state, strict, **keywords)
        names = _names_in(chosen) or []
        if strict and (missing := [name for name in state if name not in names]):
            raise tc.MismatchError(f"{chosen!r} lacks {missing}. Pass strict=False to do without")
        shards = {name: it for name, it in state.items() if _is_sharded_kind(it) and name in names}
        sharded = {key.split(".")[0] for key, it in tc.inspect(chosen).tensors.items() if it.layout}
        others = [name for name in names if name not in shards and name not in sharded]
        rest: dict[str, Any] = self._restore(chosen, shards, strict, others)
        for name in state.keys() & rest.keys():
            if hasattr(state[name], "load_state_dict"):
                state[name].load_state_dict(rest.pop(name))
            else:
                state[name] = rest.pop(name)
        return rest
