"""`from torchcairn.integrations.accelerate import Accelerator`, in place of Accelerate's own."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import accelerate
import torch
from accelerate.data_loader import IterableDatasetShard, SeedableRandomSampler
from torch.distributed.tensor import DTensor

import torchcairn as tc
from torchcairn.integrations import _first_rank
from torchcairn.integrations._common import (
    WEIGHTS_NAME,
    check_not_saved_over,
    fits_safetensors,
    logger,
    staging_for,
    warn_of_fallback,
)
from torchcairn.integrations._omegaconf import is_config

__all__ = ["Accelerator"]

_PREFIX = "checkpoint_"
_STOCK_MARKER = "random_states_0.pkl"
_STOCK_FILES = (
    *("model.safetensors", "model_[0-9]*.safetensors", "pytorch_model*", "optimizer*.bin"),
    *("optimizer_[0-9]", "scheduler*.bin", "sampler*.bin", "dl_state_dict*.bin", "scaler.pt"),
    *("random_states_*.pkl", "custom_checkpoint_*.pkl"),
)


class Accelerator(accelerate.Accelerator):
    """Its save_state() returns once the state has been copied, and commits in the background."""

    checkpoint_options: Mapping[str, Any] = MappingProxyType({})  # For torchcairn.save_async().
    _save_in_flight: tc.SaveHandle | None = None

    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, **keywords: Any
    ) -> Any:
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
        if is_automatic:
            output_dir = self._next_path()
        elif output_dir is None:
            raise ValueError("pass output_dir, or turn on automatic_checkpoint_naming")
        self._save_in_flight = self._start_save(output_dir)
        if is_automatic:
            limit = project.total_limit and max(project.total_limit, 1)
            self._series().prune(output_dir, keep=limit or None, after=self._save_in_flight)
        if self._saves_alone():
            _first_rank.track(self._save_in_flight)
        project.iteration += 1
        return output_dir if "://" in str(output_dir) else Path(output_dir)

    def load_state(self, input_dir: str | None = None, *arguments: Any, **keywords: Any) -> None:
        self.wait_for_checkpoint()
        is_automatic = self.project_configuration.automatic_checkpoint_naming
        if input_dir is None and is_automatic and not self._unsupported_set_up():
            input_dir = self._series().latest()
            if input_dir is None:
                raise tc.NotFoundError(f"{self._folder()!r} holds no finished checkpoint")
        path = input_dir and os.path.expanduser(input_dir)  # noqa: PTH111 - It may be a URL.
        if path is None or tc.standing(path) in ("foreign", "absent"):
            super().load_state(input_dir, *arguments, **keywords)
        else:
            self._restore(path, strict=keywords.get("strict", True))
        if is_automatic:
            entries = self._series().entries()
            numbers = [it.number or 0 for it in entries if it.standing != "unfinished"]
            project = self.project_configuration
            project.iteration = max([project.iteration, *(number + 1 for number in numbers)])

    def wait_for_checkpoint(self) -> None:
        """Returns once the last save_state() is durable and pruned after, or raises why not."""
        self._wait_for_own_save()
        _first_rank.wait()

    def end_training(self) -> None:
        has_saved = self._save_in_flight is not None
        try:
            self.wait_for_checkpoint()
            if has_saved:
                self._meet_other_savers()  # Only the first rank has waited for the pruning.
        finally:
            super().end_training()

    def _wait_for_own_save(self) -> None:
        save, self._save_in_flight = self._save_in_flight, None
        if save is not None:
            save.wait()

    def _saves_alone(self) -> bool:
        """Some scripts call save_state() on the main process only."""
        return self.num_processes == 1 or bool(self.checkpoint_options.get("local"))

    def _meet_other_savers(self) -> None:
        if not self._saves_alone():
            self.wait_for_everyone()

    def _unsupported_set_up(self) -> str | None:
        kind = self.distributed_type.value
        if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
            return f"{kind} is not supported"
        if kind == "FSDP" and not self.is_fsdp2:
            return "FSDP is supported from version 2"
        if self.project_configuration.save_on_each_node:
            return "save_on_each_node is not supported"
        return None

    def _folder(self) -> str:
        return os.path.join(self.project_dir, "checkpoints")  # noqa: PTH118

    def _series(self) -> tc.Series:
        return tc.Series(
            self._folder(), _PREFIX, marker=_STOCK_MARKER, local=self.num_processes == 1
        )

    def _next_path(self) -> str:
        path = f"{self._folder()}/{_PREFIX}{self.save_iteration}"
        if tc.standing(path, marker=_STOCK_MARKER) in ("committed", "foreign"):
            raise ValueError(
                f"{path!r} exists already. Call load_state() to continue that run, or set "
                "project_configuration.iteration to a number that is free"
            )
        return path

    def _start_save(self, path: str) -> tc.SaveHandle:
        models = [self.unwrap_model(it, keep_torch_compile=False) for it in self._models]
        weights = [model.state_dict(keep_vars=True) for model in models]
        options: dict[str, Any] = {"take_over": _STOCK_FILES, "local": self._saves_alone()}
        with contextlib.ExitStack() as cleanup:
            has_own_weights = False
            if hooks := self._save_model_state_pre_hook.values():
                staged = cleanup.enter_context(
                    staging_for(Path(path), self.is_main_process, self._meet_other_savers)
                )
                for hook in hooks:
                    hook(self._models, weights, str(staged))
                self._meet_other_savers()
                models, has_own_weights = weights, (staged / WEIGHTS_NAME).exists()
                options.update(assets={"": staged}, expose_assets=True)
            if weights and not has_own_weights and fits_safetensors(weights[0]):
                options["safetensors"] = {WEIGHTS_NAME: "model"}
            state = self._state(models, is_saving=True)
            options["metadata"] = {"entries": list(state), "objects": len(self._custom_objects)}
            return tc.save_async(path, state, **{**options, **self.checkpoint_options})

    def _restore(self, path: str, *, strict: bool) -> None:
        check_not_saved_over(path, _STOCK_MARKER)
        info = tc.inspect(path)
        saved = info.metadata if isinstance(info.metadata, dict) else {}
        if "entries" not in saved:
            raise tc.MismatchError(f"save_state() did not write {path!r}. Use torchcairn.restore()")
        if saved["objects"] != len(self._custom_objects):
            raise tc.MismatchError(
                f"{path!r} was saved with {saved['objects']} registered objects, but there are "
                f"{len(self._custom_objects)} now. Register the same ones, in the same order"
            )
        models = list(self._models)
        if hooks := self._load_model_state_pre_hook.values():
            tc.expose(path)
            for hook in hooks:
                hook(models, path)
        state = self._state(models, is_saving=False)
        for name in [it for it in state if it.startswith("loader") and it not in saved["entries"]]:
            del state[name]
        if info.world_size != self.num_processes:
            logger.warning(
                "%r was saved by %d processes, so the generators and loaders keep their state",
                path,
                info.world_size,
            )
        members: dict[str, Any] = {"local": self.num_processes == 1}
        tc.restore(path, state, select=list(state), strict=strict, cast=True, **members)
        self.step = state["step"]

    def _state(self, models: list[Any], *, is_saving: bool) -> dict[str, Any]:
        state = {
            **_numbered("model", models),
            **_numbered("optimizer", self._optimizers),
            **_numbered("loader", [_position_of(it) for it in self._dataloaders]),
            "rng": tc.RNG(resize="keep"),
        }
        small = {
            **_numbered("scheduler", self._schedulers),
            **_numbered("scaler", [self.scaler]),
            **_numbered("object", self._custom_objects),
            "step": self.step,
        }
        # As in Accelerate, these may differ between ranks, and the first one's count.
        takes_all = self.is_main_process or not is_saving
        return state | {name: it for name, it in small.items() if takes_all or _has_shards(it)}


def _numbered(name: str, things: list[Any]) -> dict[str, Any]:
    return {f"{name}_{i}" if i else name: it for i, it in enumerate(things) if it is not None}


def _has_shards(thing: Any) -> bool:
    if hasattr(thing, "state_dict"):
        thing = thing.state_dict()
    if isinstance(thing, Mapping | list | tuple) and not is_config(thing):
        return any(map(_has_shards, thing.values() if isinstance(thing, Mapping) else thing))
    return torch.is_tensor(thing) and isinstance(thing, DTensor)


class _Shuffling:
    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._sampler.epoch, "initial_seed": self._sampler.initial_seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._sampler.epoch, self._sampler.initial_seed = state["epoch"], state["initial_seed"]


def _position_of(loader: Any) -> tc.PerRank[Any] | None:
    parts = {}
    if getattr(loader, "use_stateful_dataloader", False):
        parts["position"] = loader
    if isinstance(loader.dataset, IterableDatasetShard):
        sampler = loader.get_sampler()
        if isinstance(sampler, SeedableRandomSampler):
            parts["shuffling"] = _Shuffling(sampler)
    return tc.PerRank(parts, resize="keep") if parts else None
