"""An optimizer of flat buffers, as FSDP and ZeRO have, shown as one of the model's parameters."""

from collections.abc import Callable
from typing import Any

import torch

from torchcairn._native.constants import Trait
from torchcairn._native.errors import MismatchError
from torchcairn._state.kinds.optimizers.vertices import Groups, Listed, parameters_of
from torchcairn._state.kinds.shards.flat_parameters import is_flat
from torchcairn._state.kinds.shards.parts import Member
from torchcairn._state.walk import Walk
from torchcairn._upstream.fsdp import shard_of


class Unflattening:
    """`groups` and `slots` are what add_groups_and_slots() takes."""

    def __init__(
        self,
        walk: Walk,
        contents: tuple[Groups, dict[Any, Any]],
        members_of: Callable[[Any], list[Member] | None],
    ) -> None:
        """`contents` are the real groups and slots. What has no members is shown as it is."""
        groups, self._own_slots = contents
        self._parameters = parameters_of(groups)
        self.groups: list[dict[str, Any]] = []
        self.slots: dict[Any, Any] = {
            name: it for name, it in self._own_slots.items() if isinstance(name, str)
        }
        # For each position as shown: the real one, and which member of that it is, if any.
        self._shown: list[tuple[int, Member | None]] = []
        positions = iter(range(len(self._parameters)))
        for group in groups:
            self.groups.append({**group, "params": []})
            for parameter, position in zip(group["params"], positions, strict=False):
                self._add(walk, parameter, position, members_of(parameter))

    def _add(self, walk: Walk, parameter: Any, position: int, members: list[Member] | None) -> None:
        def show(shown: Any, member: Member | None, its_slots: Any) -> None:
            if its_slots is not None:
                self.slots[len(self._shown)] = its_slots
            self.groups[-1]["params"].append(shown)
            self._shown.append((position, member))

        slots = self._own_slots.get(position)
        if members is None:
            show(parameter, None, slots)
            return
        shape = shard_of(parameter).shape
        for member in members:
            # Step counts that were one tensor would be restored as one, and count several times.
            own = slots and {
                name: member.of_shard(it) if getattr(it, "shape", None) == shape else _own(it)
                for name, it in slots.items()
            }
            show(member.parameter, member, own)
        if walk.restoring and is_flat(parameter):  # Release 0.1.0 has stored FSDP's flat slots.
            show(Listed(parameter, Trait.OPTIONAL), None, None)

    def flattened(self, saved: dict[Any, Any], advice: str) -> dict[Any, Any]:
        """Slots by their real positions, from those by the shown ones."""
        state: dict[Any, Any] = {}
        joined: dict[int, list[tuple[Member, dict[str, Any]]]] = {}
        for name, slots in saved.items():
            position, member = (name, None) if isinstance(name, str) else self._shown[name]
            if member is None:
                state[position] = slots
            else:
                joined.setdefault(int(position), []).append((member, slots))
        return state | {at: self._joined(at, it, advice) for at, it in joined.items()}

    def _joined(
        self, position: int, members: list[tuple[Member, dict[str, Any]]], advice: str
    ) -> dict[str, Any]:
        shard, live = shard_of(self._parameters[position]), self._own_slots.get(position) or {}
        slots: dict[str, Any] = {}
        for member, own in members:
            for name, slot in own.items():
                if torch.is_tensor(slot) and slot.shape == (member.size,) and name != "step":
                    if name not in slots:
                        slots[name] = _room_for(slot, shard, live.get(name))
                    slots[name][member.in_shard] = slot  # It is there already, if it fitted.
                elif getattr(slot, "ndim", 0) or slots.setdefault(name, slot) != slot:
                    raise MismatchError(
                        f"the parameters of a flat buffer have one {name!r}, but each was saved "
                        f"with its own. {advice}"
                    )
        for member, own in members:
            for name in slots.keys() - own.keys():
                if getattr(slots[name], "shape", None) == shard.shape:
                    slots[name][member.in_shard] = 0
        return slots


def _own(slot: Any) -> Any:
    return slot.clone() if isinstance(slot, torch.Tensor) else slot


def _room_for(slot: torch.Tensor, shard: torch.Tensor, live: Any) -> torch.Tensor:
    fits = isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (shard.shape, slot.dtype)
    return live if fits else torch.zeros_like(shard, dtype=slot.dtype)
