"""What torch.compile and torch.export must know about the public ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensorMode

from torchcairn._errors import UnsupportedError

_OPS = torch.ops.torchcairn
_LIBRARY = torch.library.Library("torchcairn", "FRAGMENT")  # type: ignore[no-untyped-call]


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
    """The results depend on the file, so a compiled function leaves its graph to call `op`."""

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


def _register(op: Any, fake: Callable[..., Any]) -> None:
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library._register_effectful_op(op, EffectType.ORDERED, lib=_LIBRARY)


def register() -> None:
    for kind in ("tensors", "shards", "slices"):
        save, restore, twin = (
            getattr(_OPS, f"{verb}_{kind}").default for verb in ("save", "restore", "_restored")
        )
        _register(save, _trace_nothing)
        _register(restore, _trace_nothing)
        _register(twin, _trace_restored)
        torch.library.register_torch_dispatch(
            restore, FunctionalTensorMode, _read_then_copy(twin), lib=_LIBRARY
        )
    for name in ("load_tensors", "tensor_keys"):
        op = getattr(_OPS, name).default
        _register(op, _refuse_tracing(op))
