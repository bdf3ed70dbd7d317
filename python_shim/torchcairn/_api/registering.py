"""register(), which teaches torchcairn a class."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torchcairn._native.errors import InvalidArgumentError, UnsupportedError
from torchcairn._native.values import CODE_TYPES, full_name
from torchcairn._state import known
from torchcairn._state.description import Ref
from torchcairn._state.kind import InPlaceKind, Kind, RebuiltKind, register_foremost, unregister
from torchcairn._state.walk import Assign, Walk

_Registered = TypeVar("_Registered")
_WHOLE_STATE = "_state"  # The one child of a value whose state is no dict of names.


def register(
    cls: _Registered,
    *,
    get_state: Callable[[Any], Any] | None = None,
    set_state: Callable[[Any, Any], object] | None = None,
    rebuild: Callable[[Any], Any] | None = None,
    name: str | None = None,
) -> _Registered:
    """Makes objects of `cls` storable, in place of any earlier registration, and returns `cls`.

    Alone, it lets a restore make a `cls` where the live state has none, and has objects of an
    otherwise unknown class saved by their attributes. `get_state(object)` returns anything that can
    be saved instead. That goes back through `set_state(object, state)`, or else `rebuild(state)`
    makes a new object. With these functions, `cls` may also be "module.Class", which is not
    imported. `name` is what a rebuilt object is stored as, by default the class's name. Without
    functions, it is a former name of the class.
    """
    has_functions = get_state is not None
    if not isinstance(cls, (type, str) if has_functions else CODE_TYPES):
        raise InvalidArgumentError(
            f"register takes a class, not {cls!r}. The name of one needs get_state"
        )
    if (set_state is not None) + (rebuild is not None) != has_functions:
        raise InvalidArgumentError("register takes get_state with either set_state or rebuild")
    own_name = cls if isinstance(cls, str) else full_name(cls)
    if get_state is None:
        unregister(own_name)
        known.registered.update({own_name: cls, name or own_name: cls})
        return cls
    kind = _in_place(get_state, set_state) if set_state else _rebuilt(get_state, rebuild)
    members = {"types": (cls,), "name": name or own_name}
    try:
        register_foremost(type(own_name, (kind,), members))
    except TypeError:
        raise InvalidArgumentError(f"another class is stored as {name!r}. Choose a name") from None
    return cls


def _in_place(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> type[Kind]:
    class InPlace(InPlaceKind):
        def get_state(self, thing: Any) -> Any:
            return get(thing)

        def set_state(self, thing: Any, state: Any) -> None:
            put(thing, state)

    return InPlace


def _rebuilt(get: Callable[[Any], Any], make: Any) -> type[Kind]:
    class Rebuilt(RebuiltKind):
        def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
            cls = type(thing)
            is_subclass = not {cls, full_name(cls)} & {*self.types}
            if is_subclass and not walk.restoring and type(make(get(thing))) is not cls:
                raise UnsupportedError(
                    f"cannot checkpoint {key or 'the state'!r}: a {full_name(cls)} would be "
                    f"rebuilt as a {self.name}. Register it too"
                )
            return super().describe(walk, thing, key, assign)

        def children(self, thing: Any) -> Mapping[Any, Any]:
            state = get(thing)
            has_names = type(state) is dict and all(type(name) is str for name in state)
            return state if has_names and _WHOLE_STATE not in state else {_WHOLE_STATE: state}

        def rebuild(self, children: dict[Any, Any]) -> Any:
            return make(children.get(_WHOLE_STATE, children))

    return Rebuilt
