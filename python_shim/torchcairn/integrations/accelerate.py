"""`from torchcairn.integrations.accelerate import Accelerator`, in place of Accelerate's own."""

import contextlib
import functools
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import accelerate

import torchcairn as tc
from torchcairn._api.drafts import Draft
from torchcairn._api.exiting import finish_saves
from torchcairn._api.library_runs import RUN_OPTIONS, LibraryRun, Step, is_sigterm_fatal
from torchcairn._state.kinds.shards.zero_buffers import is_engine
from torchcairn._upstream.accelerate_internals import registered_with
from torchcairn._upstream.prepared_loaders import PreparedLoader
from torchcairn.integrations import _deepspeed, _first_rank
from torchcairn.integrations._accelerate import resuming, saving
from torchcairn.integrations._accelerate.saving import saves_alone
from torchcairn.integrations._accelerate.state import has_shards, state_of
from torchcairn.integrations._common import REFUSALS, logger, prepare_snapshot, warn_of_fallback

__all__ = ["Accelerator"]

_PREFIX = "checkpoint_"
_STOCK_MARKER = "random_states_0.pkl"


class Accelerator(accelerate.Accelerator):
    """With automatic names or the option `background`, save_state() commits in the background."""

    checkpoint_options: Mapping[str, Any] = MappingProxyType({})  # See docs/guides/trainers.md.
    _run: LibraryRun | None = None  # Only with automatic names.
    _save_in_flight: tc.SaveHandle | None = None
    _watched: tuple[PreparedLoader, ...] = ()
    _previous = ""  # The last path that the caller has named.
    _may_defer = True  # Whether the large files can wait for the background.

    def prepare_data_loader(self, *arguments: Any, **keywords: Any) -> Any:
        loader = super().prepare_data_loader(*arguments, **keywords)
        loaders = registered_with(self).loaders
        self._watched = tuple(
            it for it in self._watched if any(it.loader is own for own in loaders)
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

    def log(self, values: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        costs = self._run.cost_to_log() if self._run else {}
        super().log({**values, **costs}, *arguments, **keywords)

    def save_state_if_due(self) -> None:
        """Call it after each step. It saves as `overhead` allows, and after a SIGTERM, which ends
        the process.

        It needs automatic names, and every process must call it.
        """
        is_main_alone = saves_alone(self) and self.num_processes > 1
        if is_main_alone or not self.project_configuration.automatic_checkpoint_naming:
            raise tc.InvalidArgumentError(
                "save_state_if_due() needs automatic_checkpoint_naming, and all processes"
            )
        self.checkpoint_options = {"save_on_sigterm": True, **self.checkpoint_options}
        run = self._open_run(local=saves_alone(self))
        prepare_snapshot(run, lambda: state_of(self, registered_with(self).models))
        if run.is_save_called_for(self.save_iteration):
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
        # Only nodes need the record of a rollback, which Accelerate would take for a checkpoint.
        number = run.number_of(path) if run and path and "node_directory" in run.options else None
        if run is None or (path and number is None):
            step: Step | None = Step.at(path or "", local=self.num_processes == 1)
        elif (step := run.choose(number)) is None:
            raise tc.NotFoundError(f"{run.path_given!r} holds no finished checkpoint")
        by_library = functools.partial(super().load_state, load_kwargs=load_kwargs, **keywords)
        skipped = {exclude} if isinstance(exclude, str) else set(exclude)
        strict = keywords.get("strict", keywords.get("load_module_strict", True))
        while step is not None:
            try:
                with contextlib.closing(step):
                    resuming.restore(
                        self, self._watched, step, by_library, skipped=skipped, strict=strict
                    )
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
        if saves_alone(self) and not self.is_main_process:
            raise ValueError(
                f"checkpoint_options has local=True, but process {self.process_index} has called "
                "save_state(). Call it on the main process only, or leave that option out"
            )
        path = self._next_path() if is_automatic else self._named_path(output_dir)
        try:
            self._save_in_flight = self._write_step(path, safe_serialization)
        except REFUSALS:
            if not self._may_defer or has_shards(self):
                raise
            self._may_defer = False
            self._save_in_flight = self._write_step(path, safe_serialization)
        project.iteration += 1
        if not self.checkpoint_options.get("background", is_automatic):
            self._wait_for_own_save()
        self._watch_save()
        return path if "://" in path else _path_that_waits(path, self._save_in_flight)

    def _write_step(self, path: str, safe_serialization: bool) -> tc.SaveHandle | None:
        draft, project = Draft(), self.project_configuration
        try:
            saving.fill(
                draft,
                self,
                self._watched,
                path,
                may_defer=self._may_defer,
                safe_serialization=safe_serialization,
            )
            if project.automatic_checkpoint_naming:
                keep = max(project.total_limit, 1) if project.total_limit else None
                run = self._open_run(local=saves_alone(self))
                return run.write(self.save_iteration, draft, keep=keep)
            options = self._options(local=saves_alone(self))
            options.pop("background", None)
            previous, self._previous = self._previous, path
            return draft.save(
                path, options, reuse=previous if options.pop("reuse", False) else None
            )
        except BaseException:
            draft.discard()
            raise

    def _options(self, *, local: bool) -> dict[str, Any]:
        return {
            "take_over": saving.STOCK_FILES,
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
        run = self._open_run(local=saves_alone(self))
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
        if self._save_in_flight is not None and saves_alone(self):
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

    def _unsupported_set_up(self) -> str | None:
        kind = self.distributed_type.value
        if kind in ("MEGATRON_LM", "XLA"):
            return f"{kind} is not supported"
        for engine in filter(is_engine, registered_with(self).models):
            if name := _deepspeed.unsupported(engine.config, engine.module):
                return f"{name} is not supported"
        if kind == "FSDP" and not self.is_fsdp2:
            return "FSDP is supported from version 2"
        if self.project_configuration.save_on_each_node:
            return "save_on_each_node is not supported"
        return None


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
