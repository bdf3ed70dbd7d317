"""Hands the results of a restore to the live objects, now or when they are attached."""

import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch.nn.modules import module as module_hooks

from torchcairn import _distributed, _errors, _modules, _native
from torchcairn._graph import Description, Destination, Phase, Target, join
from torchcairn._rebuild import Rebuilder
from torchcairn._request import call_with_state
from torchcairn._status import Outcome, Status
from torchcairn._wrappers import Sharded


@dataclasses.dataclass
class Restoration:
    """A restore whose tensors have been read."""

    outcome: Outcome
    cast: bool

    @classmethod
    def finish(
        cls, reply: _native.Reply, results: dict[str, Any], live: Description, *, cast: bool
    ) -> "Restoration":
        restoration = cls(Outcome(reply.handle, complete=results["complete"]), cast)
        restoration._apply(results, reply.tensors, live, shared=True)
        return restoration

    def status(self) -> Status:
        return Status(self.outcome)

    def attach(self, key: str, state: object) -> None:
        """Restores what is pending under `key`. In `state`, that key leads to the new child."""
        if not any(
            f"{pending}.".startswith(f"{key}.") for pending in self.outcome.fetch("pending")
        ):
            return
        reply, live = call_with_state(
            "_restore_attached", state, {"key": key}, restoring=True, subject=self.outcome.handle
        )
        self._apply(reply.value, reply.tensors, live, shared=False)
        for skipped, reason in self.outcome.fetch("reasons").items():
            if f"{skipped}.".startswith(f"{key}."):
                _native.logger.warning("%r was attached, but not restored: %s", skipped, reason)

    def _apply(
        self,
        results: dict[str, Any],
        tensors: list[torch.Tensor],
        live: Description,
        *,
        shared: bool,
    ) -> None:
        refusals: dict[str, Any] = {"missing": [], "unused": [], "cast": [], "reasons": {}}
        failure = None
        try:
            self._deliver(results, tensors, live, refusals)
        except Exception as error:  # noqa: BLE001 - The other ranks must hear of it.
            failure = error
            refusals["failure"] = _errors.to_native(error)
        self.outcome.changed()
        try:
            self.outcome.complete = _native.call(
                "_finish_restore", {**refusals, "shared": shared}, subject=self.outcome.handle
            ).value
        except _errors.CheckpointError as error:
            raise error from (failure and failure.__cause__)
        _watch_for_children(self, results["pending"], live)
        for listen in live.listeners:
            listen(self)
        _warn_of_meta_buffers(live)

    def _deliver(
        self,
        results: dict[str, Any],
        tensors: list[torch.Tensor],
        live: Description,
        refusals: dict[str, Any],
    ) -> None:
        origins = results["origins"]
        wrapped = [
            _wrap(live, tensor, *origin) for tensor, origin in zip(tensors, origins, strict=True)
        ]
        rebuilder = Rebuilder(results["rows"], wrapped, restoring=True)
        steps: list[tuple[Target, int, str]] = []
        for node, result, key in results["deliveries"]:
            if node in live.targets:
                steps.extend((target, result, key) for target in live.targets[node])
            else:
                unallocated = live.original(origins[results["rows"][result]][1])
                steps.append(
                    (
                        Target(Phase.TENSORS, None, functools.partial(_allocate, unallocated)),
                        result,
                        key,
                    )
                )

        if any(target.phase == Phase.TENSORS for target, _, _ in steps):
            for module in live.modules.values():
                _modules.detach_meta_caches(module)
        for target, result, key in sorted(steps, key=lambda step: step[0].phase):
            loader = target.apply if isinstance(target.apply, _modules.SelfLoading) else None
            if loader:
                loader.may_cast = self.cast
            try:
                value = rebuilder.build(result, target.template)
                target.apply(value)
            except Exception as error:
                raise _errors.MismatchError(
                    f"{key or 'the state'!r} did not accept what was saved ({error!r}). The live "
                    "state is partly written: restore it again before using it"
                ) from error
            if target.phase == Phase.VALUES:
                self.outcome.values[key] = value
            if loader:
                for name in ("missing", "unused", "cast"):
                    refusals[name].extend(join(key, inner) for inner in getattr(loader, name))
                refusals["reasons"].update(
                    (join(key, inner), why) for inner, why in loader.reasons.items()
                )


def _wrap(
    live: Description, tensor: torch.Tensor, destination: int, position: int, had_layout: int
) -> Any:
    """Gives a tensor that was read the same wrapper as the live one that it was modelled on."""
    if destination == Destination.NEW:
        return tensor
    model = live.original(position)
    if destination == Destination.IN_PLACE:
        return model
    if _distributed.is_dtensor(model):
        if destination == Destination.LIKE:
            return _distributed.wrap_like(model, tensor)
        return _distributed.replicate_beside(model, tensor) if had_layout else tensor
    if isinstance(model, Sharded) and destination == Destination.LIKE:
        return dataclasses.replace(model, local=tensor)
    return tensor


def _allocate(live: Any, data: Any) -> None:
    if isinstance(live, Sharded):
        live, data = live.local, data.local
    if torch.nn.parameter.is_lazy(live) or live.is_meta:  # A tied one comes once for each name.
        _modules.materialise(live, data)


def _warn_of_meta_buffers(live: Description) -> None:
    keys = [
        join(key, name)
        for key, module in live.modules.items()
        for name in module._non_persistent_buffers_set
        if getattr(module._buffers.get(name), "is_meta", False)
    ]
    if keys:
        _native.logger.warning(
            "these buffers are not persistent, so they are still on the meta device: %s",
            ", ".join(keys),
        )


# For each module with pending keys: its key, and the latest restore that left some.
_waiting: "weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, Restoration]]" = (
    weakref.WeakKeyDictionary()
)


def _watch_for_children(restoration: Restoration, pending: list[str], live: Description) -> None:
    for module in live.modules.values() if _waiting else ():
        if module in _waiting and _waiting[module][1] is not restoration:
            del _waiting[module]
    for key in pending:
        holder = key
        while holder and (holder := holder.rpartition(".")[0]) not in live.modules:
            pass
        if holder in live.modules:
            _install_hooks()
            _waiting[live.modules[holder]] = holder, restoration


def _on_registration(module: torch.nn.Module, name: str, child: object) -> None:
    if not _waiting or child is None or type(module).__hash__ is None or module not in _waiting:
        return
    holder, restoration = _waiting[module]
    key = join(holder, name)
    restoration.attach(key, {key: child})


@functools.cache
def _install_hooks() -> None:
    module_hooks.register_module_module_registration_hook(_on_registration)
    module_hooks.register_module_parameter_registration_hook(_on_registration)
    module_hooks.register_module_buffer_registration_hook(_on_registration)
