"""A graph in the form that the private ops take. ops/shim/description.h is the other half."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


class Kind:
    VALUE, TENSOR, DICT, LIST, TUPLE, MODULE, OPTIMIZER, RECORD, PER_RANK = range(9)


class Trait:
    """Bits for a node. NodeTraits in plugin/graph/graph.h explains them."""

    RECEIVER, RESIZABLE, FIXED, IMMUTABLE = 1, 2, 4, 8
    ATTACHABLE, KEEP, WRAP, INDEPENDENT = 16, 32, 64, 128


class TensorTrait:
    """Bits for a tensor. TensorTraits in plugin/graph/graph.h explains them."""

    BUFFER, STEADY, FROZEN, UNSHAPED = (1 << bit for bit in range(4))


class Destination:
    IN_PLACE, LIKE, BESIDE, NEW = range(4)


# The columns of a node's row.
KIND, TRAITS, TYPE_NAME, VALUE, NAMES, CHILDREN = range(6)


class Phase(enum.IntEnum):
    """The order in which results are applied. Objects may draw random numbers as they load."""

    TENSORS = enum.auto()
    VALUES = enum.auto()
    OPTIMIZERS = enum.auto()
    OBJECTS = enum.auto()
    GENERATORS = enum.auto()


@dataclass
class Target:
    """What takes the result for a node."""

    phase: Phase
    template: Any  # The live thing, whose types the result takes on.
    apply: Callable[[Any], object]


@dataclass
class Description:
    nodes: list[list[Any]] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    traits: list[int] = field(default_factory=list)
    layouts: list[dict[str, Any]] = field(default_factory=list)
    shardings: list[list[Any]] = field(default_factory=list)
    # These stay in Python. `originals` has what a tensor stands in for, such as its DTensor.
    originals: dict[int, Any] = field(default_factory=dict)
    targets: dict[int, list[Target]] = field(default_factory=dict)
    modules: dict[str, torch.nn.Module] = field(default_factory=dict)
    # Each is told of the restore, so that it can ask for more when it gets another child.
    listeners: list[Callable[[Any], object]] = field(default_factory=list)

    def add_node(self, kind: int, traits: int = 0, type_name: str = "", value: Any = None) -> int:
        self.nodes.append([kind, traits, type_name, value, [], []])
        return len(self.nodes) - 1

    def link(self, parent: int, name: str | int, child: int) -> None:
        row = self.nodes[parent]
        row[NAMES].append(name)
        row[CHILDREN].append(child)

    def add_tensor(self, tensor: torch.Tensor, traits: int = 0) -> int:
        """Returns the number that stands for it as a child."""
        self.tensors.append(tensor)
        self.traits.append(traits)
        return -len(self.tensors)

    def add_target(self, node: int, target: Target) -> None:
        self.targets.setdefault(node, []).append(target)

    def original(self, position: int) -> Any:
        return self.originals.get(position, self.tensors[position])

    def argument(self) -> dict[str, object]:
        return {
            "nodes": self.nodes,
            "traits": self.traits,
            "layouts": self.layouts,
            "shardings": self.shardings,
        }


def join(prefix: str, name: str | int) -> str:
    return f"{prefix}.{name}" if prefix and name != "" else f"{prefix}{name}"


def type_name_of(thing: object) -> str:
    kind = type(thing)
    return f"{kind.__module__}.{kind.__qualname__}"
