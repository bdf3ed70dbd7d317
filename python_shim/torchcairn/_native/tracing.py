"""What torch.compile and torch.export must know about torchcairn."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

from torchcairn._native.errors import UnsupportedError
from torchcairn._native.inductor import ordered_by_inductor
from torchcairn._native.library import OPS, PACKAGE

_LIBRARY = torch.library.Library("torchcairn", "FRAGMENT")  # type: ignore[no-untyped-call]
_UNTRACEABLE = (
    "load_tensors",
    "load_shard",
    "load_value",
    "tensor_keys",
    "parse_mesh",
    "parse_layout",
    "save",
    "save_async",
    "restore",
    "verify",
)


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


def _register(op: Any, fake: Callable[..., Any]) -> None:
    torch.library.register_fake(op, ordered_by_inductor(op, fake), lib=_LIBRARY)
    _register_effectful_op(op, _EffectType.ORDERED)


def _register_ops() -> None:
    for kind in ("tensors", "shards", "slices"):
        save, restore, twin = (
            getattr(OPS, f"{action}_{kind}").default for action in ("save", "restore", "_restored")
        )
        _register(save, _trace_nothing)
        _register(restore, _trace_nothing)
        _register(twin, _trace_restored)
        rules = {save: _keep_in_order, twin: _keep_in_order, restore: _read_then_copy(twin)}
        for op, rule in rules.items():
            torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=_LIBRARY)
    for name in _UNTRACEABLE:
        op = getattr(OPS, name).default
        _register(op, _refuse_tracing(op))


_register_ops()


def _is_ours(function: types.FunctionType) -> bool:
    """Generated methods can share their code with those of other packages."""
    return function.__code__.co_filename.startswith(str(PACKAGE))


def keep_out_of_graphs(*things: Any) -> None:
    """Makes a compiled function leave its graph to call these functions, or these classes' methods.

    torch.compiler.disable() would do the same, but takes seconds to import the compiler.
    """
    skip = eval_frame._FrameAction.SKIP
    for thing in things:
        if isinstance(thing, type):
            members = vars(thing).values()
            keep_out_of_graphs(*(getattr(m, "fget", m) for m in members if not isinstance(m, type)))
        elif isinstance(thing, types.FunctionType) and _is_ours(thing):
            vars(thing)["_torchdynamo_disable"] = True
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(thing.__code__, strategy)
