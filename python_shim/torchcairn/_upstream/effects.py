"""Has torch.compile and torch.export keep the ops, and keep them in order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

from torchcairn._native.errors import UnsupportedError

_Kernel = Callable[..., Any]


def _trace_nothing(
    _: str, keys: Sequence[str], tensors: Sequence[Any], *__: Any, **___: Any
) -> None:
    # PyTorch also calls this for real meta tensors, where doing nothing would pass for a save.
    for key, tensor in zip(keys, tensors, strict=False):
        if tensor.is_meta and not isinstance(tensor, FakeTensor):
            raise UnsupportedError(
                f"cannot checkpoint {key!r}: it is on the meta device, which holds no data"
            )


def _trace_restored(_: str, __: object, tensors: Sequence[Any], *___: Any, **____: Any) -> Any:
    return [torch.empty_like(tensor) for tensor in tensors]


def _refuse_tracing(op: Any) -> Callable[..., None]:
    """A graph can hold neither results that depend on the file, nor state of any type."""

    def refuse(*_: Any, **__: Any) -> None:
        raise UnsupportedOperatorException(op)

    return refuse


def _read_then_copy(twin: Any) -> Callable[..., None]:
    """A graph orders only ops that change no tensor, so a restore becomes a read and a copy."""

    def rule(mode: Any, op: Any, _: object, arguments: Any, options: Any) -> None:
        targets = options["tensors"] if "tensors" in options else arguments[2]
        with mode, torch.no_grad():
            for target, saved in zip(targets, twin(*arguments, **options), strict=True):
                target.copy_(saved)

    return rule


def _keep_in_order(mode: Any, op: Any, classes: Any, arguments: Any, options: Any) -> Any:
    """A token orders the ops. One of another graph orders nothing, and the op would be dropped."""
    token, tracing = mode._tokens.get(_EffectType.ORDERED), get_proxy_mode()
    if (
        token is not None
        and tracing
        and not has_proxy_slot(torch._from_functional_tensor(token.elem), tracing.tracer)
    ):
        raise UnsupportedError(
            f"{op.name()} cannot be compiled inside torch.cond, while_loop, map or scan. Call it "
            "outside of those, as under a plain `if`"
        )
    return mode.__torch_dispatch__(op, classes, arguments, options)


def register_effects(
    library: torch.library.Library, triples: list[tuple[Any, Any, Any]], untraceable: list[Any]
) -> dict[Any, _Kernel]:
    """Each triple is a save, a restore, and the restore's twin that returns new tensors.

    Returns the fake kernel of each op.
    """
    fakes: dict[Any, _Kernel] = {op: _refuse_tracing(op) for op in untraceable}
    for save, restore, twin in triples:
        fakes |= {save: _trace_nothing, restore: _trace_nothing, twin: _trace_restored}
        rules = {save: _keep_in_order, twin: _keep_in_order, restore: _read_then_copy(twin)}
        for op, rule in rules.items():
            torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)
    for op in fakes:
        _register_effectful_op(op, _EffectType.ORDERED)
    if torch.__version__ >= "2.16":
        return fakes
    from torchcairn._upstream.inductor import ordered_by_inductor  # noqa: PLC0415

    return {op: ordered_by_inductor(op, fake) for op, fake in fakes.items()}
