"""Anything with state_dict() and load_state_dict()."""

from typing import Any

from torchcairn._state.kind import InPlaceKind, register


def is_stateful(cls: type) -> bool:
    return all(callable(getattr(cls, name, None)) for name in ("state_dict", "load_state_dict"))


class AnyStateful(InPlaceKind):
    def get_state(self, thing: Any) -> Any:
        return thing.state_dict()

    def set_state(self, thing: Any, state: Any) -> None:
        thing.load_state_dict(state)


@register
class Stateful(AnyStateful):
    precedence = 10

    def resembles(self, cls: type) -> bool:
        return is_stateful(cls)
