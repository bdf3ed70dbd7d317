"""Restores an Accelerator's objects from one checkpoint."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from accelerate import checkpointing

import torchcairn as tc
from torchcairn._api.library_runs import Step
from torchcairn._state.kinds.shards.zero_buffers import is_engine
from torchcairn._upstream.accelerate_internals import after_load_hooks, registered_with
from torchcairn._upstream.prepared_loaders import PreparedLoader
from torchcairn.integrations import _deepspeed
from torchcairn.integrations._accelerate.state import counters_of, has_shards, numbered, state_of
from torchcairn.integrations._common import REFUSALS


def restore(
    accelerator: Any,
    watched: Sequence[PreparedLoader],
    step: Step,
    by_library: Callable[[str], object],
    *,
    skipped: set[str],
    strict: bool,
) -> None:
    """`by_library` is Accelerate's own load_state()."""
    own, is_sharded = registered_with(accelerator), has_shards(accelerator)
    if step.metadata.get("objects", len(own.objects)) != len(own.objects):
        raise tc.MismatchError(
            f"{step.origin!r} was saved with {step.metadata['objects']} registered objects, "
            f"but there are {len(own.objects)} now. Register the same ones, in order"
        )
    if not step.entries:
        step.verify()
        with contextlib.ExitStack() as patches:
            for engine in filter(is_engine, own.models):
                patches.enter_context(_deepspeed.loading_at_any_size(engine))
            by_library(step.path)
        return
    models = [] if is_sharded else list(own.models)
    if own.load_hooks:
        step.fetch()
    for hook in own.load_hooks:
        hook(models, step.path)
    state = state_of(accelerator, own.models if is_sharded else models)
    state |= counters_of(accelerator, watched)
    positions: tc.Value[list[Any]] = tc.Value([])
    state["order"] = tc.PerRank(positions, resize="keep")
    for name in [it for it in state if it.startswith(("loader", "order", "epochs"))]:
        if name not in step.entries or name.partition("_")[0] in skipped:
            del state[name]
    if step.world_size != accelerator.num_processes and any(
        isinstance(state[it], tc.PerRank) for it in state if it.startswith("loader")
    ):
        raise tc.MismatchError(
            f"{step.origin!r} was saved by {step.world_size} processes, and their data "
            "loaders' positions say nothing for another number. To begin the data again, pass "
            "exclude='loader' to load_state()"
        )

    def load_objects() -> None:
        for i, thing in enumerate(own.objects):
            checkpointing.load_custom_state(thing, step.path, i)

    def load_rest() -> None:
        if is_sharded:
            raise FileNotFoundError
        with after_load_hooks(accelerator, models):
            by_library(step.path)

    with _or_by_library(step, load_objects):
        if own.objects:
            step.restore(numbered("object", own.objects))
    with _or_by_library(step, load_rest):
        step.restore(state, strict=strict).expect_partial()
        accelerator.step = state["step"]
    if "epochs" in state:
        for loader, epoch in zip(watched, state["epochs"].value, strict=False):
            loader.loader.iteration = epoch
    for loader, position in zip(watched, positions.value, strict=False):
        loader.go_to(position)


@contextlib.contextmanager
def _or_by_library(step: Step, load: Callable[[], None]) -> Iterator[None]:
    """Accelerate may accept what a restore refuses. If its file is missing, the refusal stands."""
    try:
        yield
    except REFUSALS as refusal:
        step.verify()
        try:
            load()
        except FileNotFoundError:
            raise refusal from None
