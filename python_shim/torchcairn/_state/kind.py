"""Kinds of state, and the registry that finds an object's. docs/internals/kinds.md is the guide."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

from torchcairn._native import classes
from torchcairn._native.constants import Form, Role, Trait, TypeName
from torchcairn._native.errors import MismatchError
from torchcairn._state.description import Ref
from torchcairn._state.keys import type_name_of
from torchcairn._state.known import short_name
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Shards, Walk


class OngoingRestore(Protocol):
    outcome: classes.RestoreOutcome

    def origin_of(self, tensor: object) -> tuple[int, str] | None: ...
    def note_unmatched(self, missing: Iterable[str], unused: Iterable[str]) -> None: ...
    def pending(self) -> list[str]: ...
    def attach(self, key: str, state: object) -> None: ...


class Kind:
    """How some objects are checkpointed. Most kinds derive from one of the classes below.

    Each save, restore or load makes its own instance, which may keep what it learns on the way.
    """

    # The classes that it takes, with their subclasses. "module.Class" names one of a library
    # without importing that.
    types: ClassVar[tuple[type | str, ...]] = ()
    # Among kinds that find a class by resembles(), the lowest number comes first.
    precedence: ClassVar[int] = 0
    # The stored vertices that build() is for: those of these forms, and with this type name if any.
    forms: ClassVar[tuple[int, ...]] = ()
    name: ClassVar[str] = ""
    # Whether it only wraps other state, and so has no stored vertex of its own.
    is_wrapper: bool = False

    def resembles(self, cls: type) -> bool:
        """Whether it takes a class by its methods or fields. Kinds that name the class go first."""
        return False

    def takes(self, thing: Any) -> bool:
        """Lets a kind pass an object of its classes on to the next kind."""
        return True

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        """Adds `thing` to the walk. A vertex of its own must come before those of its children."""
        raise NotImplementedError

    def shards_of(self, walk: Walk, tensors: list[Any]) -> Shards | None:
        """For tensors of one of its classes, if all can be described in bulk by local shards."""
        return None

    def children(self, thing: Any) -> Mapping[Any, Any]:
        """What a container holds, by name."""
        return {}

    def new_child(self, thing: Any) -> Any:
        """A template for a saved child that the live container does not have yet."""
        return None

    def has_identity(self, thing: Any) -> bool:
        """Whether the program needs this very object back, so that not even Value replaces it."""
        return True

    def build_like(self, saved: Saved) -> Any:
        """A new object like `saved.template`, which is of this kind. Or else NotImplemented."""
        return NotImplemented

    def build(self, saved: Saved) -> Any:
        """A new object from a stored vertex of one of its `forms`."""
        raise NotImplementedError

    def before_restore(self, restore: OngoingRestore, *, allocates: bool) -> None:
        """Tensors have been read, and nothing else has been applied."""

    def after_restore(self, restore: OngoingRestore) -> None:
        """All has been applied."""


class DataKind(Kind):
    """The base of the kinds whose objects a restore may replace by equal ones."""

    def has_identity(self, thing: Any) -> bool:
        return False


class ContainerKind(Kind):
    """For objects that hold other state. Each of their children() is restored where it lies."""

    def set_child(self, thing: Any, name: str, child: Any) -> None:
        """For a child that cannot change in place, such as a number."""
        setattr(thing, name, child)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        vertex = walk.add_container(thing, Form.DICT, Trait.IDENTITY, role=Role.FIXED)
        walk.visit_children(
            vertex, self.children(thing).items(), key, functools.partial(self.set_child, thing)
        )
        return vertex


class InPlaceKind(Kind):
    """For objects that keep their own state. The live object takes what was saved."""

    role: ClassVar[int] = Role.LOADER
    is_wrapper = True

    def get_state(self, thing: Any) -> Any:
        """Any state that can be saved, such as a dict of tensors and plain values."""
        raise NotImplementedError

    def set_state(self, thing: Any, state: Any) -> None:
        """`state` is what get_state() once returned, as new objects."""
        raise NotImplementedError

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        load = functools.partial(self.set_state, thing)
        return add_object(walk, thing, self.get_state(thing), key, load, role=self.role)

    def build_like(self, saved: Saved) -> Any:
        """For a saved and a live object that are in the same place, but were not paired by key."""
        is_none = saved.vertex.form == Form.VALUE and saved.vertex.value is None
        if is_none and not saved.vertex.type_name.startswith(TypeName.STATE_OF):
            return None
        self.set_state(saved.template, saved.build_like(self.get_state(saved.template)))
        return saved.template


def add_object(
    walk: Walk, thing: Any, state: Any, key: str, load: Callable[[Any], object], *, role: int
) -> Ref:
    """Adds a receiver that stays the same object wherever it is."""
    ref = walk.add_receiver(thing, state, key, load, role, traits=Trait.IDENTITY)
    vertex = walk.vertices[ref]
    if walk.is_in_state_dict and vertex.form == Form.DICT:  # So that it never comes back as a dict.
        vertex.form, vertex.type_name = Form.OBJECT, TypeName.STATE_OF + type_name_of(thing)
    elif not vertex.type_name:
        vertex.type_name = TypeName.STATE_OF + type_name_of(thing)
    return ref


class RebuiltKind(DataKind):
    """For values that cannot change. A new one takes the live one's place.

    It needs `name` and children(). The name is stored, so it must stay the same for ever.
    """

    forms = (Form.OBJECT,)

    def rebuild(self, children: dict[Any, Any]) -> Any:
        """The value whose children() these were."""
        raise NotImplementedError

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        vertex = walk.add_vertex(
            Form.OBJECT, 0, self.name, role=Role.VARIABLE if assign else Role.IN_PLACE
        )
        walk.make_assignable(vertex, thing, assign)
        walk.visit_children(vertex, self.children(thing).items(), key, None)
        return vertex

    def build(self, saved: Saved) -> Any:
        children = dict(saved.items())
        try:
            return self.rebuild(children)
        except Exception as error:
            raise MismatchError(
                f"cannot make a {self.name} of {list(children)} ({error!r}). If only some of its "
                "keys are selected, select the whole value"
            ) from error


_KindClass = TypeVar("_KindClass", bound=type[Kind])
_registered: list[type[Kind]] = []


def register(kind: _KindClass) -> _KindClass:
    """A decorator that adds a kind."""
    _check(kind, _registered)
    _registered.append(kind)
    return kind


def register_foremost(kind: type[Kind]) -> None:
    """Adds a kind that goes before the others for its classes, and replaces one just like it."""
    _check(kind, [it for it in _registered if it.__name__ != kind.__name__])
    unregister(kind.__name__)
    _registered.insert(0, kind)


def unregister(class_name: str) -> None:
    _registered[:] = [it for it in _registered if it.__name__ != class_name]


def _check(kind: type[Kind], others: list[type[Kind]]) -> None:
    if not isinstance(kind.types, tuple):
        raise TypeError(f"{kind.__name__}.types must be a tuple. Is a comma missing?")
    if any(kind.name == it.name and {*kind.forms} & {*it.forms} for it in others):
        raise TypeError(f"{kind.__name__} needs a name of its own, to be stored under")


class Kinds:
    """An instance of each kind, for one save, restore or load."""

    def __init__(self) -> None:
        self.all = [kind() for kind in _registered]
        self._for_stored = {(form, kind.name): kind for kind in self.all for form in kind.forms}
        self._rebuilt = [kind for kind in self.all if isinstance(kind, RebuiltKind)]
        self._candidates: dict[type, list[Kind]] = {}

    def of(self, thing: Any) -> Kind:
        """The first kind that takes `thing`: by its nearest named class, or by resemblance."""
        cls = thing.__class__  # Unlike type(), this sees through a proxy.
        if cls not in self._candidates:
            named = [(_resolved(each), kind) for kind in self.all for each in kind.types]
            alike = sorted(
                (it for it in self.all if it.resembles(cls)), key=lambda it: it.precedence
            )
            nearest = [it for base in cls.__mro__ for each, it in named if each is base]
            self._candidates[cls] = nearest + alike
        for kind in self._candidates[cls]:
            if kind.takes(thing):
                break
        return kind  # The last one resembles every class, and refuses.

    def for_stored(self, form: int, type_name: str) -> Kind:
        if found := self._for_stored.get((form, type_name)):
            return found
        moved = [it for it in self._rebuilt if short_name(it.name) == short_name(type_name)]
        return moved[0] if form == Form.OBJECT and len(moved) == 1 else self._for_stored[form, ""]


def _resolved(cls: type | str) -> object:
    if isinstance(cls, type):
        return cls
    module, _, name = cls.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)
