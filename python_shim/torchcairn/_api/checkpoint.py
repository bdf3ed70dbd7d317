"""Checkpoint: named objects with numbered saves, in the manner of tf.train.Checkpoint."""

import functools
import os
from typing import Any

from typing_extensions import Unpack

from torchcairn._api.arguments import RestoreOptions
from torchcairn._api.restoring import restore_state
from torchcairn._api.saving import save
from torchcairn._api.status import Status
from torchcairn._api.turns import Turns
from torchcairn._native import classes
from torchcairn._native.calls import StrPath, path_argument, run
from torchcairn._native.constants import Form, Role, Trait, TypeName
from torchcairn._native.errors import InvalidArgumentError, NotFoundError
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kind import Kind, OngoingRestore, register
from torchcairn._state.walk import Assign, Walk
from torchcairn._upstream.modules import member_named

_COUNTER = "save_counter"


class Checkpoint:
    """Named objects with numbered saves, in the manner of tf.train.Checkpoint.

    It holds `root`'s children and the named objects, which are also its attributes. An attribute
    that is set after a restore gets its saved state at once.
    """

    save_counter: int
    _root: Any
    _named: dict[str, Any]
    _restored_as: tuple[str, OngoingRestore] | None
    _counted: bool
    _turns: Turns

    def __init__(self, root: object = None, **named: object) -> None:
        vars(self).update(save_counter=0, _root=root, _named={}, _restored_as=None, _counted=False)
        vars(self).update(_turns=Turns("the checkpoint"))
        for name, child in named.items():
            setattr(self, name, child)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turns=Turns("the checkpoint"))

    def __getattr__(self, name: str) -> Any:
        if name == "root" and self._root is not None:
            return self._root
        try:
            return vars(self)["_named"][name]
        except KeyError:
            raise AttributeError(f"the checkpoint has no {name!r}") from None

    def __setattr__(self, name: str, child: object) -> None:
        if name in vars(self):
            vars(self)[name] = child
            return
        if hasattr(Checkpoint, name) or name == "root":
            raise InvalidArgumentError(f"{name!r} is a name of Checkpoint's own. Choose another")
        own = self._root_child(name)
        if own is not None and own is not child:
            raise InvalidArgumentError(f"the root has another object named {name!r}. Rename one")
        is_new = name not in self._named
        self._named[name] = child
        if is_new and self._restored_as is not None:
            key, restoration = self._restored_as
            restoration.attach(join(key, name), {key: self} if key else self)

    def _root_child(self, name: str) -> object:
        root = self._root
        return root.get(name) if isinstance(root, dict) else member_named(root, name)

    def write(self, path: StrPath, **options: Any) -> str:
        """Saves to exactly `path`, without the counter. Takes the options of torchcairn.save()."""

        def without_counter() -> None:
            self._counted = False
            save(path, self, **options)

        self._turns.take(without_counter)
        return os.fspath(path)

    def save(self, prefix: StrPath, **options: Any) -> str:
        """Counts one up, saves to `<prefix>-<save_counter>`, and returns that path.

        If the prefix has a checkpoint with a higher number, counting goes on from there.
        """
        return self._turns.take(lambda: self._save(os.fspath(prefix), options))

    def _save(self, prefix: str, options: dict[str, Any]) -> str:
        self._counted = True
        before = self.save_counter
        self.save_counter = max(before, _latest_number(prefix) or 0) + 1
        path = f"{prefix}-{self.save_counter}"
        try:
            save(path, self, **options)
        except BaseException:
            self.save_counter = before
            raise
        return path

    def read(
        self, path: StrPath, *, strict: bool | None = None, **options: Unpack[RestoreOptions]
    ) -> Status:
        """Restores as restore() does, and leaves the counter alone."""
        return self._restore(path, strict, options, counted=False)

    def restore(
        self, path: StrPath | None, *, strict: bool | None = None, **options: Unpack[RestoreOptions]
    ) -> Status:
        """Restores the objects, and the counter, so that numbering continues.

        Anything missing or mismatched raises MismatchError, unless `strict` is False. Unused keys
        wait for objects that are attached later, unless it is True.
        """
        if path is None:
            raise NotFoundError("there is no checkpoint to restore: the path is None")
        return self._restore(path, strict, options, counted=True)

    def _restore(
        self, path: StrPath, strict: bool | None, options: RestoreOptions, *, counted: bool
    ) -> Status:
        def restore() -> Status:
            self._counted = counted
            manner = (
                {"strict": True, "allows_unused": True} if strict is None else {"strict": strict}
            )
            return restore_state(path, self, options, by_name=True, **manner)

        return self._turns.take(restore)

    def __repr__(self) -> str:
        root = "" if self._root is None else f" of a {type(self._root).__name__}"
        return f"<Checkpoint{root} with {list(self._named)}, saved {self.save_counter} times>"

    @staticmethod
    def latest(prefix: StrPath) -> str | None:
        """The highest-numbered checkpoint that save(prefix) made, or None."""
        number = _latest_number(prefix)
        return None if number is None else f"{os.fsdecode(prefix)}-{number}"


def _latest_number(prefix: StrPath) -> int | None:
    return run(classes.Series.latest_number, path_argument(prefix))


@register
class _Checkpoints(Kind):
    types = (Checkpoint,)

    def __init__(self) -> None:
        self._described: list[tuple[Checkpoint, str]] = []

    def describe(self, walk: Walk, thing: Checkpoint, key: str, assign: Assign) -> Ref:
        self._described.append((thing, key))
        own = walk.add_container(thing, Form.DICT)
        if thing._root is not None:
            root = walk.visit(thing._root, key, None)
            if root < 0 or walk.vertices[root].form not in (
                Form.DICT,
                Form.MODULE,
                Form.RECORD,
                Form.OBJECT,
            ):
                raise InvalidArgumentError(
                    "the root must be a module or a dict. Give this one a name"
                )
            walk.become(own, root)
        vertex = walk.vertices[own]
        vertex.names, vertex.children = list(vertex.names), list(vertex.children)
        vertex.traits |= Trait.ATTACHABLE | Trait.IDENTITY

        first_named = len(vertex.children)
        # A copy, since another thread or a signal handler may attach a child meanwhile.
        named = [item for item in thing._named.copy().items() if thing._root_child(item[0]) is None]
        walk.visit_children(own, named, key, thing._named.__setitem__)
        if thing._counted and _COUNTER not in vertex.names:
            counter = [(_COUNTER, thing.save_counter)]
            walk.visit_children(own, counter, key, functools.partial(setattr, thing))
            walk.vertices[vertex.children[-1]].type_name = TypeName.SAVE_COUNTER
        # A root that loads its own state must not be handed the named children too.
        for position in (
            range(first_named, len(vertex.children)) if vertex.role >= Role.VARIABLE else ()
        ):
            if (child := vertex.children[position]) < 0:
                child = vertex.children[position] = walk.add_tensor_vertex(child)
            walk.vertices[child].traits |= Trait.INDEPENDENT
        return own

    def after_restore(self, restore: OngoingRestore) -> None:
        for checkpoint, key in self._described:
            checkpoint._restored_as = key, restore
