"""Keeps Inductor from dropping or reordering the ops.

In torch 2.9 it takes the end of the chain of effects for dead code, and the last save with it. From
2.10 on, until 2.16, it files the order of effects under names that its scheduler never looks up, so
that a save can overtake the restore before it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType

torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)


def _ordered(fallback: Callable[..., Any]) -> Callable[..., Any]:
    from torch._inductor.virtualized import V  # noqa: PLC0415

    def lower(*arguments: Any, **options: Any) -> Any:
        graph = V.graph
        previous = graph.effectful_ops.get(_EffectType.ORDERED)
        known = len(graph.operations)
        result = fallback(*arguments, **options)
        if previous is not None:
            for added in graph.operations[known:]:
                graph.additional_buffer_deps[added.get_operation_name()].add(previous.get_name())
        return result

    return lower


def ordered_by_inductor(op: Any, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fake`, made to tell Inductor the order of `op` once it is loaded.

    Inductor takes seconds to import, and runs the fake kernel of each op before it lowers any.
    """

    @functools.wraps(fake)
    def trace(*arguments: Any, **options: Any) -> Any:
        lowering = sys.modules.get("torch._inductor.lowering")
        if lowering is not None and op not in lowering.lowerings:
            lowering.lowerings[op] = _ordered(lowering.fallback_handler(op))
        return fake(*arguments, **options)

    return trace
