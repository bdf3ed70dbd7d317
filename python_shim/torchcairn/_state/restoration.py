"""Hands the results of a restore to the live objects, now or when they are attached."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from torchcairn._native import classes, errors, wire
from torchcairn._native.calls import call, logger, run
from torchcairn._native.constants import Destination
from torchcairn._state.allocation import note_shared_storages
from torchcairn._state.description import Description, Target
from torchcairn._state.keys import is_under
from torchcairn._state.live import Live, with_state
from torchcairn._state.saved import Builder
from torchcairn._upstream.compiler import keep_out_of_graphs


@dataclass
class Results:
    columns: "classes.Columns"  # Of the graph of results.
    # For each delivery.
    receivers: list[int]  # Its live vertex.
    keys: "classes.Plain"
    # For each tensor that was read.
    tensors: list[torch.Tensor]
    destinations: list[int]
    live_positions: list[int]  # Of the live one that it is modelled on.
    had_layouts: list[bool]
    sources: list[int]  # Which saved tensor it is.
    stored_dtypes: list[str]


class Restoration:
    """A restore whose tensors have been read. It does not keep the live objects alive."""

    def __init__(self, restored: "classes.Restored", live: Live) -> None:
        """Applies the results."""
        self.outcome, results = restored
        self.values: dict[str, Any] = {}
        self._origins: dict[int, tuple[int, str]] = {}
        self._apply(results, live)

    def origin_of(self, tensor: object) -> tuple[int, str] | None:
        """For a tensor that is being delivered: its saved number, and its stored dtype."""
        return self._origins.get(id(tensor))

    def note_unmatched(self, missing: Iterable[str], unused: Iterable[str]) -> None:
        """For keys that only a receiver can judge."""
        call(self.outcome.note_unmatched, *([*map(wire.utf8, it)] for it in (missing, unused)))

    def pending(self) -> list[str]:
        return list(wire.decode(call(self.outcome.pending)))

    def attach(self, key: str, state: object) -> None:
        """Restores what is pending under `key`. In `state`, that key leads to the new child."""
        if not any(is_under(pending, key) for pending in self.pending()):
            return
        results, live = with_state(
            lambda native: run(self.outcome.attach, native, key), state, restoring=True
        )
        if results is not None:
            self._apply(results, live)
        for skipped, reason in wire.decode(call(self.outcome.reasons)).items():
            if is_under(skipped, key):
                logger.warning("%r was attached, but not restored: %s", skipped, reason)

    def _apply(self, results: "classes.Results", live: Live) -> None:
        failure = None
        try:
            self._deliver(Results(**results), live)
        except Exception as error:  # noqa: BLE001 - The other ranks must hear of it.
            failure = error
        self._origins = {}
        try:
            run(self.outcome.finish, None if failure is None else errors.to_native(failure))
        except errors.CheckpointError as error:
            raise error from (failure and failure.__cause__)
        for kind in live.kinds.all:
            kind.after_restore(self)

    def _deliver(self, results: Results, live: Live) -> None:
        description, positions = live.description, results.live_positions
        read = zip(
            results.tensors, results.destinations, positions, results.had_layouts, strict=True
        )
        wrapped = [_wrap(description, *each) for each in read]
        origins = zip(results.sources, results.stored_dtypes, strict=True)
        self._origins = dict(zip(map(id, wrapped), origins, strict=True))
        builder = Builder(live.kinds, results.columns, wrapped, description)
        # Tensors have no target, and most have no vertex here. One that gets a delivery is lazy or
        # on the meta device, and the delivery is its memory.
        targets = [
            description.vertices[it].target if it < len(description.vertices) else None
            for it in results.receivers
        ]
        if not all(targets):
            note_shared_storages(description.tensors)
        for kind in live.kinds.all:
            kind.before_restore(self, allocates=not all(targets))
        for asked, result, key in zip(
            targets, builder.roots, wire.decode(results.keys), strict=True
        ):
            target = asked or Target(None, description.stand_in(positions[~result]).allocate, False)
            try:
                value = builder.build(result, target.template)
                target.apply(value)
            except Exception as error:
                cause = str(error) if isinstance(error, errors.CheckpointError) else repr(error)
                message = call(classes.RestoreOutcome.refusal_text, key, cause)
                raise errors.MismatchError(wire.decode(message)) from error
            if target.is_value:
                self.values[key] = value


def _wrap(
    live: Description, tensor: torch.Tensor, destination: int, position: int, had_layout: bool
) -> Any:
    """Gives a tensor that was read the same wrapper as the live one that it was modelled on."""
    if destination == Destination.IN_PLACE:
        return live.stand_in(position).original
    if position not in live.stand_ins:
        return tensor
    if destination == Destination.LIKE:
        return live.stand_ins[position].like(tensor)
    return live.stand_ins[position].beside(tensor, had_layout=had_layout)


keep_out_of_graphs(Restoration.attach)
