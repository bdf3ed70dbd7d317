"""What torch.compile and torch.export must know about torchcairn.

The compiler's names are private. If one has changed, the ops refuse to be compiled, and all else
works as before.
"""

import contextlib
import functools
import types
from typing import Any, NoReturn

import torch

from torchcairn._native.errors import UnsupportedError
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


def _refuse_compiling(op: Any, cause: str, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        f"{op.name()} cannot be compiled with torch {torch.__version__} ({cause}). Call it outside "
        "the compiled function"
    )


def register_ops() -> None:
    """Without a fake kernel, the compiler would drop an op that returns nothing."""
    save, restore, twin = (
        [getattr(OPS, f"{action}_{kind}").default for kind in ("tensors", "shards", "slices")]
        for action in ("save", "restore", "_restored")
    )
    untraceable = [getattr(OPS, name).default for name in _UNTRACEABLE]
    try:
        from torchcairn._upstream.effects import register_effects  # noqa: PLC0415

        fakes = register_effects(_LIBRARY, list(zip(save, restore, twin, strict=True)), untraceable)
    except (ImportError, AttributeError, TypeError) as error:
        ops = save + restore + twin + untraceable
        fakes = {op: functools.partial(_refuse_compiling, op, str(error)) for op in ops}
    for op, fake in fakes.items():
        torch.library.register_fake(op, fake, lib=_LIBRARY)


def _is_ours(function: types.FunctionType) -> bool:
    """Generated methods can share their code with those of other packages."""
    return function.__code__.co_filename.startswith(str(PACKAGE))


def keep_out_of_graphs(*things: Any) -> None:
    """Makes a compiled function leave its graph to call these functions, or these classes' methods.

    torch.compiler.disable() would do the same, but takes seconds to import the compiler.
    """
    for thing in things:
        if isinstance(thing, type):
            members = vars(thing).values()
            keep_out_of_graphs(*(getattr(m, "fget", m) for m in members if not isinstance(m, type)))
        elif isinstance(thing, types.FunctionType) and _is_ours(thing):
            vars(thing)["_torchdynamo_disable"] = True
            _skip_frames_of(thing.__code__)


def _skip_frames_of(code: types.CodeType) -> None:
    # Dynamo otherwise traces the function, and leaves its graph at each call into C++.
    with contextlib.suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
