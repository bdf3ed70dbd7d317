"""DeepSpeed's optimizers, shown as the one that they wrap would be without ZeRO."""

import contextlib
import functools
import sys
from typing import Any

import torch

from torchcairn._native.errors import UnsupportedError
from torchcairn._state import annexes
from torchcairn._state.description import Ref
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.optimizers.flat import Unflattening
from torchcairn._state.kinds.optimizers.standard import add_standard, install_saved, is_standard
from torchcairn._state.kinds.shards.zero_buffers import Buffer, Known, refusal_of
from torchcairn._state.walk import Assign, Walk
from torchcairn._upstream.deepspeed import has_boundary_set_by_hand, relink_slots

# plugin/interop/archives/zero.cc gives DeepSpeed's own checkpoints the same annex.
_ENGINE = "_engine"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_DECOUPLED = "decoupled_weight_decay"


def wrapper_of(walk: Walk, optimizer: Any) -> Any:
    """ZeRO's optimizer around `optimizer`, if the engine is in the state. Or None."""
    if "deepspeed" not in sys.modules:
        return None
    wrappers = (it for it, _ in Known.to(walk).buffers.values() if it.optimizer is optimizer)
    return next(wrappers, None)


def check_not_wrapped(walk: Walk, optimizer: Any, key: str) -> None:
    """ZeRO leaves the optimizer that it wraps nothing but one rank's part of a flat buffer."""
    masters = Known.to(walk).masters if "deepspeed" in sys.modules else None
    firsts = (it for group in optimizer.param_groups for it in group["params"][:1])
    if masters and any(it.untyped_storage().data_ptr() in masters for it in firsts):
        raise _lack_of_engine(key)


def _lack_of_engine(key: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot checkpoint {key or 'the state'!r} without its DeepSpeed engine, which has the "
        "rest of its state. Put the engine in the state, in place of its module"
    )


def _check_not_accumulating(engine: Any, key: str) -> None:
    """A program that sets the boundaries of accumulation by hand is not checked."""
    count = engine.gradient_accumulation_steps()
    is_counted = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    is_counted &= not has_boundary_set_by_hand(engine)
    if is_counted and (done := engine.micro_steps % count):
        raise UnsupportedError(
            f"cannot checkpoint {key or 'the state'!r}: its engine has accumulated the gradients "
            f"of {done} batches of {count}, and those can be neither saved nor replaced. Save and "
            "restore when engine.global_steps has just advanced"
        )


def awaits_wrapper(walk: Walk, optimizer: Any) -> bool:
    """Whether a first pass must skip the optimizer, since its engine may come later."""
    if "deepspeed" not in sys.modules or not walk.is_first_pass:
        return False
    # ZeRO leaves a group one buffer, or at stage 3 none.
    awaits = all(len(it["params"]) <= 1 for it in optimizer.param_groups)
    walk.wants_second_pass |= awaits
    return awaits


@register
class ZeroOptimizers(Kind):
    types = ("deepspeed.runtime.base_optimizer.DeepSpeedOptimizer",)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        known, inner = Known.to(walk), thing.optimizer
        buffers, engine = known.open(thing, key), known.engines.get(id(thing))
        if engine is None and walk.is_first_pass:  # It may come later in the state.
            walk.wants_second_pass = True
            return walk.add_unchecked()
        if engine is None:
            raise _lack_of_engine(key)
        if not walk.is_check:
            _check_not_accumulating(engine, key)
        if not (is_standard(inner) or _is_deepspeeds(inner)):
            raise refusal_of(key, f"under ZeRO, a {type(inner).__name__}, which loads itself,")
        groups = [
            _options_of(inner, group) | {"params": [it.masters for it in buffers if it.group == i]}
            for i, group in enumerate(inner.param_groups)
        ]
        slots = {i: own for i, it in enumerate(buffers) if (own := _slots_of(walk, inner, it))}
        members = {id(it.masters): it.members for it in buffers}
        shown = Unflattening(walk, (groups, slots), lambda masters: members[id(masters)])

        def install(saved: dict[str, Any]) -> None:
            state = shown.flattened(saved["state"], "Leave out the optimizer's state with exclude")
            _install(thing, groups, saved | {"state": state})

        vertex = add_standard(walk, thing, inner, (shown.groups, shown.slots), key, install)
        load = functools.partial(_load_engine, thing, engine)
        annexes.add_optional(walk, vertex, _ENGINE, _engine_state(thing, engine), key, load=load)
        return vertex


def _is_deepspeeds(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("deepspeed.ops.")


def _options_of(inner: Any, group: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed's own Adam is put in PyTorch's terms, so that each takes the other's state."""
    options = {name: it for name, it in group.items() if name != "param_names"}
    if hasattr(inner, "adam_w_mode"):
        options[_DECOUPLED] = bool(inner.adam_w_mode)
        if options.get("bias_correction"):
            del options["bias_correction"]
    return options


def _slots_of(walk: Walk, inner: Any, buffer: Buffer) -> Any:
    """A fresh Adam gets room for its moments now, so that a restore needs no second copy."""
    slots = inner.state.get(buffer.masters)
    if slots or not walk.restoring or "betas" not in inner.param_groups[buffer.group]:
        return slots
    rooms = walk.notes.setdefault("room for moments", {})
    if id(buffer.masters) not in rooms:
        names = "exp_avg", "exp_avg_sq"
        rooms[id(buffer.masters)] = {it: torch.zeros_like(buffer.masters) for it in names}
    return rooms[id(buffer.masters)]


def _install(optimizer: Any, groups: list[dict[str, Any]], saved: dict[str, Any]) -> None:
    inner = optimizer.optimizer
    for slots in saved["state"].values() if _is_deepspeeds(inner) else ():
        if "step" in slots:
            slots["step"] = int(slots["step"])
    for options in saved["param_groups"] if hasattr(inner, "adam_w_mode") else ():
        options.pop(_DECOUPLED, None)
    with contextlib.ExitStack() as undoing:
        # At stage 3 a group has its buffers only during a step.
        for group, shown in zip(inner.param_groups, groups, strict=True):
            undoing.callback(group.__setitem__, "params", group["params"])
            group["params"] = shown["params"]
        install_saved(inner, [it for group in groups for it in group["params"]], saved)
    relink_slots(optimizer)


def _objects_of(optimizer: Any, engine: Any) -> dict[str, Any]:
    objects = {
        "lr_scheduler": engine.lr_scheduler,
        "grad_scaler": optimizer.torch_autocast_gradscaler,
    }
    return {name: it for name, it in objects.items() if it is not None}


def _dynamic_scaler_of(optimizer: Any) -> Any:
    scaler = getattr(optimizer, "loss_scaler", None)
    return scaler if getattr(scaler, "dynamic", False) else None


def _engine_state(optimizer: Any, engine: Any) -> dict[str, Any]:
    state = {name: getattr(engine, name) for name in _COUNTERS}
    state |= {name: it.state_dict() for name, it in _objects_of(optimizer, engine).items()}
    if scaler := _dynamic_scaler_of(optimizer):
        state["loss_scale"] = {name: getattr(scaler, name) for name in _LOSS_SCALE}
    return state


def _load_engine(optimizer: Any, engine: Any, saved: dict[str, Any]) -> None:
    for name in saved.keys() & _COUNTERS:
        setattr(engine, name, saved[name])
    for name, it in _objects_of(optimizer, engine).items():
        if name in saved:
            it.load_state_dict(saved[name])
    if scaler := _dynamic_scaler_of(optimizer):
        vars(scaler).update(
            {name: it for name, it in saved.get("loss_scale", {}).items() if name in _LOSS_SCALE}
        )
