"""`from torchcairn.integrations.accelerate import Accelerator`, in place of Accelerate's own."""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from types import MappingProxyType
from typing import Any

import accelerate
import torch
from accelerate import checkpointing
from torch.distributed.tensor import DTensor

import torchcairn as tc
from torchcairn._api.drafts import Draft
from torchcairn._api.exiting import finish_saves
from torchcairn._api.library_runs import RUN_OPTIONS, LibraryRun, Step, is_sigterm_fatal
from torchcairn._state.kinds.shards.zero_buffers import is_engine
from torchcairn._upstream.patching import replaced
from torchcairn._upstream.prepared_loaders import PreparedLoader
from torchcairn._upstream.torch_files import is_ordinary, pickled
from torchcairn.integrations import _deepspeed, _first_rank
from torchcairn.integrations._common import REFUSALS, is_sharded, logger, warn_of_fallback
from torchcairn.integrations._omegaconf import is_config

__all__ = ["Accelerator"]

_PREFIX = "checkpoint_"
_STOCK_MARKER = "random_states_0.pkl"
_STOCK_FILES = (
    *("model.safetensors", "model_[0-9]*.safetensors", "pytorch_model*", "optimizer*.bin"),
    *("optimizer_[0-9]", "scheduler*.bin", "sampler*.bin", "dl_state_dict*.bin", "scaler.pt"),
    *("latest", "zero_to_*.py"),
    *("random_states_*.pkl", "custom_checkpoint_*.pkl"),
)


class Accelerator(accelerate.Accelerator):
    """With automatic names or the option `background`, save_state() commits in the background."""

    checkpoint_options: Mapping[str, Any] = MappingProxyType({})  # See docs/guides/trainers.md.
    _run: LibraryRun | None = None  # Only with automatic names.
    _save_in_flight: tc.SaveHandle | None = None
    _watched: tuple[PreparedLoader, ...] = ()
    _previous = ""  # The last that was named by the caller.
    _defers = True  # Whether the large files can wait for the background.

    def prepare_data_loader(self, *arguments: Any, **keywords: Any) -> Any:
        loader = super().prepare_data_loader(*arguments, **keywords)
        self._watched = tuple(
            it for it in self._watched if any(it.loader is own for own in self._dataloaders)
        )
        if PreparedLoader.suits(loader) and not any(it.loader is loader for it in self._watched):
            self._watched += (PreparedLoader(loader),)
        return loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        watched = next((it for it in self._watched if it.loader is dataloader), None)
        rest = watched and watched.rest_after(num_batches)
        return super().skip_first_batches(dataloader, num_batches) if rest is None else rest

    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, **keywords: Any
    ) -> Any:
        with self._run.stalling() if self._run else contextlib.nullcontext():
            return self._save_step(output_dir, safe_serialization, keywords)

    def _save_step(self, output_dir: str | None, safe_serialization: bool, keywords: Any) -> Any:
        self._wait_for_own_save()
        project = self.project_configuration
        is_automatic = project.automatic_checkpoint_naming
        if reason := self._unsupported_set_up():
            warn_of_fallback("Accelerate", reason)
            if output_dir is not None and not is_automatic:
                if self.is_main_process:
                    tc.remove(output_dir)  # Its manifest would hide what is saved beside it.
                self.wait_for_everyone()
            return super().save_state(output_dir, safe_serialization, **keywords)
        if self._saves_alone() and not self.is_main_process:
            raise ValueError(
                f"checkpoint_options has local=True, but process {self.process_index} has called "
                "save_state(). Call it on the main process only, or leave that option out"
            )
        path = self._next_path() if is_automatic else self._named_path(output_dir)
        try:
            self._save_in_flight = self._write_step(path, safe_serialization)
        except REFUSALS:
            if not self._defers or self._is_sharded():
                raise
            self._defers = False
            self._save_in_flight = self._write_step(path, safe_serialization)
        project.iteration += 1
        if not self.checkpoint_options.get("background", is_automatic):
            self._wait_for_own_save()
        self._watch_save()
        return path if "://" in path else _path_that_waits(path, self._save_in_flight)

    def log(self, values: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        costs = self._run.cost_to_log() if self._run else {}
        super().log({**values, **costs}, *arguments, **keywords)

    def save_state_if_due(self) -> None:
        """Call it after each step. It saves as `overhead` allows, and after a SIGTERM, which ends
        the process.

        It needs automatic names, and every process must call it.
        """
        if not self.project_configuration.automatic_checkpoint_naming or self._saves_alone() != (
            self.num_processes == 1
        ):
            raise tc.InvalidArgumentError(
                "this needs automatic_checkpoint_naming, and all processes"
            )
        self.checkpoint_options = {"save_on_sigterm": True, **self.checkpoint_options}
        if self._open_run(local=self._saves_alone()).is_save_called_for(self.save_iteration):
            self.save_state()

    def load_state(
        self, input_dir: str | None = None, load_kwargs: Any = None, **keywords: Any
    ) -> None:
        self.wait_for_checkpoint()
        exclude = keywords.pop("exclude", ())
        is_automatic = self.project_configuration.automatic_checkpoint_naming
        path = input_dir and os.path.expanduser(input_dir)  # noqa: PTH111 - It may be a URL.
        if not (path and tc.standing(path) == "committed") and (
            self._unsupported_set_up() or not (path or is_automatic)
        ):
            super().load_state(input_dir, load_kwargs, **keywords)
            return
        run = self._open_run(local=self.num_processes == 1) if is_automatic else None
        # Without nodes, going back needs no record, which the library would take for a checkpoint.
        number = run.number_of(path) if run and path and "node_directory" in run.options else None
        if run is None or (path and number is None):
            step: Step | None = Step.at(path or "", local=self.num_processes == 1)
        elif (step := run.choose(number)) is None:
            raise tc.NotFoundError(f"{run.path_given!r} holds no finished checkpoint")
        while step is not None:
            try:
                with contextlib.closing(step):
                    self._restore(step, exclude, load_kwargs, keywords)
                break
            except tc.CorruptionError as error:
                if path or run is None or (earlier := run.choose(before=step.number)) is None:
                    raise
                logger.warning("passing over %r: %s", step.origin, error)
                step = earlier
        if run is not None:
            entries = tc.Series(run.path_given, _PREFIX, marker=_STOCK_MARKER, local=True).entries()
            # The next save takes the place of one that was passed over.
            numbers = [
                run.furthest,
                *(it.number for it in entries if path and it.standing != "unfinished"),
            ]
            project = self.project_configuration
            project.iteration = max(
                [project.iteration, *(it + 1 for it in numbers if it is not None)]
            )

    def wait_for_checkpoint(self) -> None:
        """Returns once the last save_state() is durable and pruned after, or raises why not."""
        self._wait_for_own_save()
        if self._run is not None:
            self._run.wait()
        _first_rank.wait()

    def wait_for_everyone(self) -> None:
        self.wait_for_checkpoint()  # Scripts take this barrier for the end of all ranks' saves.
        super().wait_for_everyone()

    def end_training(self) -> None:
        try:
            self.wait_for_checkpoint()
            self._close_run()
        finally:
            super().end_training()

    # The run.

    def _options(self, *, local: bool) -> dict[str, Any]:
        return {
            "take_over": _STOCK_FILES,
            "expose_assets": True,
            **self.checkpoint_options,
            "local": local,
        }

    def _open_run(self, *, local: bool) -> LibraryRun:
        folder = os.path.join(self.project_dir, "checkpoints")  # noqa: PTH118 - It may be a URL.
        options = self._options(local=local)
        if self._run is None or (self._run.path_given, self._run.options) != (folder, options):
            is_first = self._run is None
            self._close_run()
            self._run = LibraryRun(
                folder,
                _PREFIX,
                _STOCK_MARKER,
                options if is_first else options | {"overwrite": False},
            )
            self._run.options = options
        return self._run

    def _close_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def _next_path(self) -> str:
        run = self._open_run(local=self._saves_alone())
        if run.furthest is not None and run.furthest >= self.save_iteration:
            raise ValueError(
                f"{run.path_of(run.furthest)!r} exists already. Call load_state() to continue that "
                "run, or set checkpoint_options = {'overwrite': True} to delete it"
            )
        return run.path_of(self.save_iteration)

    def _named_path(self, output_dir: Any) -> str:
        if output_dir is None:
            raise ValueError("pass output_dir, or turn on automatic_checkpoint_naming")
        if names := self.checkpoint_options.keys() & set(RUN_OPTIONS) - {"reuse"}:
            raise tc.InvalidArgumentError(
                f"{min(names)} needs automatic_checkpoint_naming, since it is about a whole run"
            )
        return str(os.fspath(output_dir))

    def _watch_save(self) -> None:
        if self._save_in_flight is not None and self._saves_alone():
            _first_rank.track(self._save_in_flight)
        if self._run is not None:
            self._run.leave_if_stopped()
        if self._save_in_flight and is_sigterm_fatal() and not (self._run and self._run._signals):
            signal.signal(signal.SIGTERM, _end_after_saves)

    def _wait_for_own_save(self) -> None:
        save, self._save_in_flight = self._save_in_flight, None
        if save is None:
            return
        if self._run is None:
            save.wait()
        elif not save._succeeds():
            self._run.wait()  # It raises the failure, once.

    def _saves_alone(self) -> bool:
        """Some scripts call save_state() on the main process only."""
        return self.num_processes == 1 or bool(self.checkpoint_options.get("local"))

    def _is_sharded(self) -> bool:
        return any(map(is_sharded, (*self._models, *self._optimizers)))

    def _unsupported_set_up(self) -> str | None:
        kind = self.distributed_type.value
        if kind in ("MEGATRON_LM", "XLA"):
            return f"{kind} is not supported"
        for engine in filter(is_engine, self._models):
            if name := _deepspeed.unsupported(engine.config, engine.module):
                return f"{name} is not supported"
        if kind == "FSDP" and not self.is_fsdp2:
            return "FSDP is supported from version 2"
        if self.project_configuration.save_on_each_node:
            return "save_on_each_node is not supported"
        return None

    # Saving.

    def _write_step(self, path: str, safe_serialization: bool) -> tc.SaveHandle | None:
        draft, hooks = Draft(), list(self._save_model_state_pre_hook.values())
        folder = str(draft.make_folder(path, is_bulky=bool(hooks) or not self._defers))
        try:
            models = self._models if self._is_sharded() else []
            weights = (
                [] if models else [self.get_state_dict(it, unwrap=False) for it in self._models]
            )
            originals = [dict(it) for it in weights]
            if hooks and self.is_main_process:
                _bring_along_hooks_files(path, folder)
            for hook in hooks:
                hook(self._models, weights, folder)
            draft.release_siblings(path)
            # Only the first process's weights are written, so a hook may take them there alone.
            kept = [
                next((i for i, own in enumerate(originals) if _are_same(own, it)), None)
                for it in weights
            ]
            if not self._saves_alone():
                (kept,) = accelerate.utils.broadcast_object_list([kept])
            defers = self._defers and None not in kept
            checkpointing.save_accelerator_state(
                folder,
                *(([], []) if defers else (weights, self._optimizers)),
                *(self._schedulers, self._dataloaders, self.process_index, self.step, self.scaler),
                safe_serialization=safe_serialization,
            )
            if defers:
                self._describe(draft, models or [self._models[i] for i in kept if i is not None])
                self._name_files(draft, weights, safe_serialization)
            else:
                for i, thing in enumerate(self._custom_objects):
                    checkpointing.save_custom_state(thing, folder, i)
            draft.metadata = {"entries": list(draft.state), "objects": len(self._custom_objects)}
            if not self._saves_alone():
                draft.gather()
            for file in draft.files:  # Accelerate writes after the hooks, so its own count.
                Path(folder, file.name).unlink(missing_ok=True)
            if not self.project_configuration.automatic_checkpoint_naming:
                options = self._options(local=self._saves_alone())
                options.pop("background", None)
                previous, self._previous = self._previous, path
                return draft.save(
                    path, options, reuse=previous if options.pop("reuse", False) else None
                )
            limit = self.project_configuration.total_limit
            run = self._open_run(local=self._saves_alone())
            return run.write(self.save_iteration, draft, keep=(limit and max(limit, 1)) or None)
        except BaseException:
            draft.discard()
            raise

    def _describe(self, draft: Draft, models: list[Any]) -> None:
        draft.state = self._state(models) | _numbered("object", self._custom_objects)
        if self._watched:
            positions = tc.Value([it.position() for it in self._watched])
            draft.state["order"] = tc.PerRank(positions, resize="keep")
        # As in Accelerate, the first process's count.
        if self.is_main_process:
            draft.state |= self._counters()

    def _name_files(self, draft: Draft, weights: list[Any], safe_serialization: bool) -> None:
        if not self.is_main_process:
            return
        for name, own in _numbered("model", weights).items():
            if safe_serialization and all(map(is_ordinary, own.values())):
                first_names = {
                    (it.data_ptr(), it.shape, it.stride()) if it.numel() else key: key
                    for key, it in reversed(own.items())
                }
                draft.add_safetensors(
                    f"{name}.safetensors", {key: own[key] for key in reversed(first_names.values())}
                )
            else:
                draft.add_torch_file(f"pytorch_{name}.bin", *pickled(own))
        for name, optimizer in (
            () if self._is_sharded() else _numbered("optimizer", self._optimizers).items()
        ):
            draft.add_torch_file(f"{name}.bin", *pickled(optimizer.state_dict()))
        for i, state in enumerate(it.state_dict() for it in self._custom_objects):
            if not _has_shards(state):
                draft.add_torch_file(f"custom_checkpoint_{i}.pkl", *pickled(state))

    def _state(self, models: list[Any]) -> dict[str, Any]:
        def own(loader: Any) -> Any:
            parts = (
                {"position": loader} if getattr(loader, "use_stateful_dataloader", False) else None
            )
            return (
                tc.PerRank(parts) if parts and not self.checkpoint_options.get("local") else parts
            )

        return {
            **_numbered(
                "model",
                [
                    it if is_engine(it) else self.unwrap_model(it, keep_torch_compile=False)
                    for it in models
                ],
            ),
            **_numbered("optimizer", self._optimizers),
            **_numbered("loader", [*map(own, self._dataloaders)]),
            "rng": tc.RNG(),
        }

    def _counters(self) -> dict[str, Any]:
        return {
            **_numbered("scheduler", self._schedulers),
            **_numbered("scaler", [self.scaler]),
            "epochs": tc.Value([it.epoch() for it in self._watched]),
            "step": self.step,
        }

    # Loading.

    def _restore(
        self, step: Step, exclude: Any, load_kwargs: Any, keywords: dict[str, Any]
    ) -> None:
        if step.metadata.get("objects", len(self._custom_objects)) != len(self._custom_objects):
            raise tc.MismatchError(
                f"{step.origin!r} was saved with {step.metadata['objects']} registered objects, "
                f"but there are {len(self._custom_objects)} now. Register the same ones, in order"
            )
        if not step.entries:
            step.verify()
            with contextlib.ExitStack() as patches:
                for engine in filter(is_engine, self._models):
                    patches.enter_context(_deepspeed.loading_at_any_size(engine))
                super().load_state(step.path, load_kwargs, **keywords)
            return
        models = [] if self._is_sharded() else list(self._models)
        if self._load_model_state_pre_hook:
            step.fetch()
        for hook in self._load_model_state_pre_hook.values():
            hook(models, step.path)
        state = self._state(self._models if self._is_sharded() else models) | self._counters()
        positions: tc.Value[list[Any]] = tc.Value([])
        state["order"] = tc.PerRank(positions, resize="keep")
        skipped = {exclude} if isinstance(exclude, str) else set(exclude)
        for name in [it for it in state if it.startswith(("loader", "order", "epochs"))]:
            if name not in step.entries or name.partition("_")[0] in skipped:
                del state[name]
        if step.world_size != self.num_processes and any(
            isinstance(state[it], tc.PerRank) for it in state if it.startswith("loader")
        ):
            raise tc.MismatchError(
                f"{step.origin!r} was saved by {step.world_size} processes, and their data "
                "loaders' positions say nothing for another number. To begin the data again, pass "
                "exclude='loader' to load_state()"
            )
        objects = _numbered("object", self._custom_objects)
        with self._or_by_library(step, lambda: self._load_objects(step)):
            if objects:
                step.restore(objects)
        with self._or_by_library(
            step, lambda: self._load_rest(step, models, load_kwargs, keywords)
        ):
            step.restore(
                state, strict=keywords.get("strict", keywords.get("load_module_strict", True))
            ).expect_partial()
            self.step = state["step"]
        for watched, epoch in zip(
            self._watched, state["epochs"].value if "epochs" in state else (), strict=False
        ):
            watched.loader.iteration = epoch
        for watched, position in zip(self._watched, positions.value, strict=False):
            watched.go_to(position)

    @contextlib.contextmanager
    def _or_by_library(self, step: Step, load: Any) -> Iterator[None]:
        """It may accept what a restore refuses. Where it has no file, the refusal stands."""
        try:
            yield
        except REFUSALS as refusal:
            step.verify()
            try:
                load()
            except FileNotFoundError:
                raise refusal from None

    def _load_objects(self, step: Step) -> None:
        for i, thing in enumerate(self._custom_objects):
            checkpointing.load_custom_state(thing, step.path, i)

    def _load_rest(
        self, step: Step, models: list[Any], load_kwargs: Any, keywords: dict[str, Any]
    ) -> None:
        if self._is_sharded():
            raise FileNotFoundError
        with replaced(self, "_models", models), replaced(self, "_load_model_state_pre_hook", {}):
            super().load_state(step.path, load_kwargs, **keywords)


def _path_that_waits(name: str, save: tc.SaveHandle | None) -> Path:
    """Whoever uses the path is about to read the checkpoint. From then on it is a plain Path."""
    path = Path(name)
    plain = type(path)

    def wait_and_get(_: Path, attribute: str) -> Any:
        if save is not None:
            save.wait()
        path.__class__ = plain
        return getattr(path, attribute)

    members = {"__slots__": (), "__getattribute__": wait_and_get}
    path.__class__ = type(plain.__name__, (plain,), members)
    return path


def _end_after_saves(number: int, _: object) -> None:
    """A save_state() that has returned is not lost to the signal."""
    finish_saves()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _bring_along_hooks_files(path: str, folder: str) -> None:
    """In a directory that is saved to again, a hook finds what it wrote there before."""
    if not Path(path).is_dir() or tc.standing(path) != "committed":
        return
    for name in tc.inspect(path).assets:
        if Path(path, name).is_file() and not any(fnmatchcase(name, it) for it in _STOCK_FILES):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(path, name), Path(folder, name))


def _numbered(name: str, things: list[Any]) -> dict[str, Any]:
    return {f"{name}_{i}" if i else name: it for i, it in enumerate(things) if it is not None}


def _are_same(one: Mapping[str, Any], other: Any) -> bool:
    return list(one) == list(other) and all(one[key] is other[key] for key in one)


def _has_shards(thing: Any) -> bool:
    if isinstance(thing, Mapping | list | tuple) and not is_config(thing):
        return any(map(_has_shards, thing.values() if isinstance(thing, Mapping) else thing))
    return torch.is_tensor(thing) and isinstance(thing, DTensor)
