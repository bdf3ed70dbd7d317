"""Checkpoint: named objects with numbered saves, in the manner of tf.train.Checkpoint."""

import functools
import os
from typing import Any

from typing_extensions import Unpack

from torchcairn import _native
from torchcairn._applying import Restoration
from torchcairn._describe import Describer, Transparent
from torchcairn._errors import InvalidArgumentError, NotFoundError
from torchcairn._graph import CHILDREN, KIND, NAMES, TRAITS, TYPE_NAME, Kind, Trait, join
from torchcairn._native import StrPath
from torchcairn._restoring import RestoreOptions, start_restoration
from torchcairn._saving import save
from torchcairn._status import Status
from torchcairn._turns import Turns

_COUNTER = "save_counter"


class Checkpoint(Transparent):
    """Holds `root`'s children and the named objects, which are also its attributes.

    An attribute that is set after a restore gets its saved state at once.
    """

    save_counter: int
    _root: Any
    _named: dict[str, Any]
    _restored_as: tuple[str, Restoration] | None
    _counted: bool
    _turns: Turns

    def __init__(self, root: object = None, **named: object) -> None:
        vars(self).update(save_counter=0, _root=root, _named={}, _restored_as=None, _counted=False)
        vars(self).update(_turns=Turns("the checkpoint"))
        for name, child in named.items():
            setattr(self, name, child)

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
        if isinstance(root, dict):
            return root.get(name)
        attributes = getattr(root, "__dict__", {})
        holders = (attributes.get(part, {}) for part in ("_modules", "_parameters", "_buffers"))
        return next((holder[name] for holder in holders if name in holder), None)

    def _describe(self, describer: Describer, key: str) -> int:
        out = describer.out
        node = describer.container(self, Kind.DICT)
        if self._root is not None:
            root = describer.visit(self._root, key, None)
            if root < 0 or out.nodes[root][KIND] not in (Kind.DICT, Kind.MODULE, Kind.RECORD):
                raise InvalidArgumentError(
                    "the root must be a module or a dict. Give this one a name"
                )
            describer.become(node, root)
        row = out.nodes[node]
        row[NAMES], row[CHILDREN] = list(row[NAMES]), list(row[CHILDREN])
        row[TRAITS] |= Trait.ATTACHABLE
        out.listeners.append(lambda restoration: setattr(self, "_restored_as", (key, restoration)))

        own = len(row[CHILDREN])
        named = [
            (name, child) for name, child in self._named.items() if self._root_child(name) is None
        ]
        describer.fill(node, named, key, self._named.__setitem__)
        if self._counted and _COUNTER not in row[NAMES]:
            describer.fill(
                node, [(_COUNTER, self.save_counter)], key, functools.partial(setattr, self)
            )
            out.nodes[row[CHILDREN][-1]][TYPE_NAME] = "torchcairn.save_counter"
        # A root that loads its own state must not be handed these too.
        for position in range(own, len(row[CHILDREN])) if row[TRAITS] & Trait.RECEIVER else ():
            if (child := row[CHILDREN][position]) < 0:
                child = row[CHILDREN][position] = out.add_node(Kind.TENSOR, value=~child)
            out.nodes[child][TRAITS] |= Trait.INDEPENDENT
        return node

    def write(self, path: StrPath, **options: Any) -> str:
        """Saves to exactly `path`, without the counter. Takes the options of torchcairn.save()."""

        def without_counter() -> None:
            self._counted = False
            save(path, self, **options)

        self._turns.take(without_counter)
        return os.fspath(path)

    def save(self, prefix: StrPath, **options: Any) -> str:
        """Counts one up, saves to "<prefix>-<save_counter>", and returns that path."""
        return self._turns.take(lambda: self._save(os.fspath(prefix), options))

    def _save(self, prefix: str, options: dict[str, Any]) -> str:
        self._counted = True
        self.save_counter += 1
        path = f"{prefix}-{self.save_counter}"
        try:
            save(path, self, **options)
        except BaseException:
            self.save_counter -= 1
            raise
        return path

    def read(
        self, path: StrPath, *, strict: bool = False, **options: Unpack[RestoreOptions]
    ) -> Status:
        """Restores what matches, and leaves the counter alone."""
        return self._restore(path, strict, options, counted=False)

    def restore(
        self, path: StrPath | None, *, strict: bool = False, **options: Unpack[RestoreOptions]
    ) -> Status:
        """Restores what matches, and the counter, so that numbering continues."""
        if path is None:
            raise NotFoundError("there is no checkpoint to restore: the path is None")
        return self._restore(path, strict, options, counted=True)

    def _restore(
        self, path: StrPath, strict: bool, options: RestoreOptions, *, counted: bool
    ) -> Status:
        def restore() -> Status:
            self._counted = counted
            return start_restoration(path, self, options, strict=strict, by_name=True).status()

        return self._turns.take(restore)

    @staticmethod
    def latest(prefix: StrPath) -> str | None:
        """The highest-numbered checkpoint that save(prefix) made, or None."""
        path = _native.call("_latest_numbered", {"prefix": _native.path_argument(prefix)}).value
        return None if path is None else os.fsdecode(path)
