"""What Lightning keeps under private names, and the patches of its Trainer and its loading."""

import contextlib
import glob
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from torchcairn._upstream.patching import replaced, wrap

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
pytorch: Any = importlib.import_module(_PACKAGES[_INSTALLED[0]][0])
fabrics: list[Any] = [importlib.import_module(_PACKAGES[name][1]) for name in _INSTALLED]

_CONNECTOR = "trainer.connectors.checkpoint_connector", "_CheckpointConnector"
_FIT_LOOP = "loops.fit_loop", "_FitLoop"
_EPOCH_LOOP = "loops.training_epoch_loop", "_TrainingEpochLoop"
_KEEPER = "callbacks", "ModelCheckpoint"
# The module, the class and the name of each method that can be wrapped.
_METHODS = {
    "choose_path": (*_CONNECTOR, "_parse_ckpt_path"),
    "resume": (*_CONNECTOR, "resume_start"),
    "dump_checkpoint": (*_CONNECTOR, "dump_checkpoint"),
    "load_loader_states": (*_FIT_LOOP, "_load_combined_loader_states"),
    "start_fit": (*_FIT_LOOP, "on_run_start"),
    "end_fit": (*_FIT_LOOP, "on_run_end"),
    "run_epoch": (*_EPOCH_LOOP, "run"),
    "end_batch": (*_EPOCH_LOOP, "on_advance_end"),
    "iterate": ("utilities.combined_loader", "CombinedLoader", "__iter__"),
    "save_by_callback": (*_KEEPER, "_save_checkpoint"),
    "file_exists": (*_KEEPER, "file_exists"),
    "link": (*_KEEPER, "_link_checkpoint"),
    "save_by_trainer": ("trainer", "Trainer", "save_checkpoint"),
    "save_by_strategy": ("strategies", "Strategy", "save_checkpoint"),
}


def imported_packages() -> list[str]:
    return [package for package, _ in _PACKAGES.values() if package in sys.modules]


def _class_in(package: str, module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"{package}.{module}"), name)


def wrap_methods(package: str, **wrappers: Callable[..., Any]) -> None:
    for purpose, wrapper in wrappers.items():
        module, cls, name = _METHODS[purpose]
        wrap(_class_in(package, module, cls), name, wrapper)


def watch_paths(package: str, on_read: Callable[[Any, str], None]) -> None:
    """`on_read` gets a ModelCheckpoint, and the path that somebody is asking it for."""

    def watched(name: str) -> property:
        def get(callback: Any) -> Any:
            if name not in vars(callback):
                raise AttributeError(name)
            on_read(callback, vars(callback)[name])
            return vars(callback)[name]

        return property(get, lambda callback, path: vars(callback).update({name: path}))

    for name in ("best_model_path", "last_model_path"):
        setattr(_class_in(package, *_KEEPER), name, watched(name))


def file_system_of(path: str) -> Any:
    return fabrics[0].utilities.cloud_io.get_filesystem(path)


def load_file(*arguments: Any, **keywords: Any) -> Any:
    return fabrics[0].utilities.cloud_io._load(*arguments, **keywords)


@contextlib.contextmanager
def loading_by(
    cls: type, load: Callable[..., Any], load_state_dict: Callable[..., Any]
) -> Iterator[None]:
    """For `cls.load_from_checkpoint()`."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(replaced(cls, "load_state_dict", load_state_dict))
        for package in imported_packages():
            patches.enter_context(replaced(sys.modules[f"{package}.core.saving"], "pl_load", load))
        yield


def plug_in_of(strategy: Any) -> Any:
    """The public property would make one."""
    return getattr(strategy, "_checkpoint_io", None)


def wants_shards(strategy: Any) -> bool:
    """DeepSpeed's strategy has no such argument."""
    return bool(getattr(strategy, "_save_distributed_checkpoint", True))


def insert_base(strategy: Any, mixin: type) -> None:
    cls = type(strategy)
    first = type(cls.__name__, (cls,), {})  # Python takes a class's layout from its first base.
    strategy.__class__ = type(cls.__name__, (first, mixin, cls), {})


def note_resumed_from(trainer: Any, path: str) -> None:
    """The public setter would have each later call load it too."""
    trainer._checkpoint_connector._ckpt_path = path


def is_accumulating(epoch_loop: Any) -> bool:
    return bool(epoch_loop._should_accumulate())


def stop_as_for_sigterm(epoch_loop: Any) -> NoReturn:
    epoch_loop.trainer._signal_connector.received_sigterm = True
    raise sys.modules[type(epoch_loop).__module__].SIGTERMException


def keeper_of(trainer: Any) -> Any:
    """The first ModelCheckpoint whose checkpoints can be resumed."""
    callbacks = (it for it in trainer.checkpoint_callbacks if hasattr(it, "_save_last_checkpoint"))
    return next((it for it in callbacks if not it.save_weights_only), None)


def save_last(trainer: Any) -> None:
    keeper = keeper_of(trainer)
    with replaced(keeper, "save_last", True):
        keeper._save_last_checkpoint(trainer, keeper._monitor_candidates(trainer))


def last_paths_of(callback: Any, trainer: Any) -> list[str]:
    """Lightning's own list lacks a bucket's scheme, and a file that was being replaced."""
    if not hasattr(callback, "_find_last_checkpoints"):
        return [callback.ckpt_path] if hasattr(callback, "ckpt_path") else []
    callback._fs.invalidate_cache()
    found = callback._find_last_checkpoints(trainer)
    paths = [os.path.join(callback.dirpath, Path(it).name) for it in found]  # noqa: PTH118
    return paths + glob.glob(f"{glob.escape(str(callback.dirpath))}/last*.replaced")  # noqa: PTH207


def seeing_files(
    callback: Any, exists: Mapping[str, bool]
) -> contextlib.AbstractContextManager[None]:
    """A ModelCheckpoint then asks `exists`, and not its file system."""
    return replaced(callback, "_fs", SimpleNamespace(exists=exists.get))


def is_read_at_once(callback: Any, trainer: Any) -> bool:
    """By a logger that uploads, or by a subclass of ModelCheckpoint."""

    def is_lightnings(thing: Any) -> bool:
        return getattr(thing, "__module__", "").startswith(("lightning", "pytorch_lightning"))

    own = (name for cls in type(callback).__mro__ if not is_lightnings(cls) for name in vars(cls))
    if any(it.startswith(("_save", "on_")) for it in own):
        return True
    hooks = ((it, getattr(it, "after_save_checkpoint", None)) for it in trainer.loggers)
    return any(hook and getattr(it, "_log_model", not is_lightnings(hook)) for it, hook in hooks)
