"""An optimizer of FSDP's flat parameters, shown as one of the model's own parameters."""

from typing import Any

import torch

from torchcairn._native.constants import Trait
from torchcairn._native.errors import MismatchError
from torchcairn._state.kinds.optimizers.nodes import Listed, parameters_of
from torchcairn._state.kinds.shards.flat_parameters import (
    Member,
    is_flat,
    members_of,
    shard_of,
)
from torchcairn._state.walk import Walk


class Unflattening:
    """`groups` and `slots` are what add_groups_and_slots() takes."""

    def __init__(self, walk: Walk, optimizer: Any, own_slots: dict[Any, Any]) -> None:
        self._parameters = parameters_of(optimizer.param_groups)
        self.groups: list[dict[str, Any]] = []
        self.slots: dict[Any, Any] = {
            name: it for name, it in own_slots.items() if isinstance(name, str)
        }
        # For each position as shown: the real one, and which member of that it is, if any.
        self._shown: list[tuple[int, Member | None]] = []
        positions = iter(range(len(self._parameters)))
        for group in optimizer.param_groups:
            self.groups.append(group | {"params": []})
            for parameter, position in zip(group["params"], positions, strict=False):
                self._add(walk, parameter, position, own_slots.get(position))

    def _add(self, walk: Walk, parameter: Any, position: int, slots: Any) -> None:
        def show(shown: Any, member: Member | None, its_slots: Any) -> None:
            if its_slots is not None:
                self.slots[len(self._shown)] = its_slots
            self.groups[-1]["params"].append(shown)
            self._shown.append((position, member))

        if not is_flat(parameter):
            show(parameter, None, slots)
            return
        shape = shard_of(parameter).shape
        for member in members_of(walk, parameter):
            # Step counts that were one tensor would be restored as one, and count several times.
            own = slots and {
                name: member.of_shard(it) if getattr(it, "shape", None) == shape else _own(it)
                for name, it in slots.items()
            }
            show(member.parameter, member, own)
        if walk.restoring:  # Checkpoints of release 0.1.0 have the flat slots.
            show(Listed(parameter, Trait.OPTIONAL), None, None)

    def flattened(self, saved: dict[Any, Any]) -> dict[Any, Any]:
        """Slots by their real positions, from those by the shown ones."""
        state: dict[Any, Any] = {}
        joined: dict[int, list[tuple[Member, dict[str, Any]]]] = {}
        for name, slots in saved.items():
            position, member = (name, None) if isinstance(name, str) else self._shown[name]
            if member is None:
                state[position] = slots
            else:
                joined.setdefault(int(position), []).append((member, slots))
        return state | {at: _joined(self._parameters[at], it) for at, it in joined.items()}


def _own(slot: Any) -> Any:
    return slot.clone() if isinstance(slot, torch.Tensor) else slot


def _joined(flat: Any, members: list[tuple[Member, dict[str, Any]]]) -> dict[str, Any]:
    slots: dict[str, Any] = {}
    for member, own in members:
        for name, slot in own.items():
            if isinstance(slot, torch.Tensor) and slot.shape == (member.size,) and name != "step":
                if name not in slots:
                    slots[name] = torch.zeros_like(shard_of(flat), dtype=slot.dtype)
                slots[name][member.in_shard] = slot
            elif getattr(slot, "ndim", 0) or slots.setdefault(name, slot) != slot:
                raise MismatchError(
                    f"FSDP keeps one {name!r} for {flat._fqns[0]!r} and the parameters that it is "
                    "flattened with, but each has its own. Pass it use_orig_params=True"
                )
    return slots
