"""Modules. Each is described as its flat state dict."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.jit import ScriptModule
from torch.nn import Module, RNNBase
from torch.optim.swa_utils import AveragedModel

from torchcairn._native.constants import Form, Role, TensorTrait, Trait, TypeName
from torchcairn._state.description import Ref, Target
from torchcairn._state.keys import join
from torchcairn._state.kind import Kind, OngoingRestore, register
from torchcairn._state.kinds.modules.fsdp import Unflattened
from torchcairn._state.kinds.modules.late_children import watch_for_children
from torchcairn._state.kinds.modules.meta import unlisted_meta_tensors
from torchcairn._state.kinds.modules.metrics import add_metrics, mark_counts, place_listed_counts
from torchcairn._state.kinds.modules.ordinary import Listing, entry_traits, is_ordinary_class
from torchcairn._state.kinds.modules.own_loading import OwnLoad, loads_itself, own_state_dict
from torchcairn._state.kinds.modules.published import record_published_forms
from torchcairn._state.kinds.modules.scripted import add_assigned, outermost_scripted
from torchcairn._state.kinds.modules.unset_buffers import fill_buffer, unset_buffers
from torchcairn._state.kinds.modules.wrapper_hooks import WrapperHooks
from torchcairn._state.kinds.modules.wrappers import Names
from torchcairn._state.kinds.modules.zero import Partitioned
from torchcairn._state.kinds.shards.parts import InParts
from torchcairn._state.parameter_keys import KeyedParameters
from torchcairn._state.state_dicts import versions_of
from torchcairn._state.walk import Assign, Walk, failure_at
from torchcairn._upstream.modules import (
    EXTRA_STATE,
    SAVE_OWN_ENTRIES,
    all_children_of,
    hooks_before_save,
    own_buffers,
    own_parameters,
    transient_names,
    version_of,
)


@register
class Modules(Kind):
    types = (Module,)

    _restore: OngoingRestore

    def __init__(self) -> None:
        self._by_key: dict[str, Module] = {}  # The modules that do not load themselves.
        self._fsdp, self._zero = Unflattened(), Partitioned()
        self._wrapper_hooks = WrapperHooks()
        self._averages: set[int] = set()  # Parameters that change outside of any optimizer step.
        self._is_ordinary = functools.cache(is_ordinary_class)
        self._has_meta_buffers = False
        self._metrics: list[Module] = []
        self._empty_rnns: list[RNNBase] = []
        self._replaced_buffers: set[str] = set()  # By a method of a scripted module.

    def describe(self, walk: Walk, thing: Module, key: str, assign: Assign) -> Ref:
        self._zero.open(walk, thing, key)
        if (inner := self._unwrap(walk, thing)) is not thing:
            return walk.visit(inner, key, None)
        first = len(walk.tensors)
        walk.parameter_keys.add_if_needed(functools.partial(_keyed_parameters, thing, key))
        with walk.inside(state_dict=False):
            if walk.restoring and self._loads_itself(thing, key):
                vertex = self._add_self_loading(walk, thing, key)
            else:
                vertex = walk.add_container(
                    thing, Form.MODULE, Trait.ATTACHABLE | Trait.IDENTITY, {}
                )
                self._add_entries(walk, vertex, thing, (key, ""), None)
                if not walk.restoring:
                    record_published_forms(walk.vertices[vertex], thing)
        if walk.restoring and (
            self._has_meta_buffers or any(it.is_meta for it in walk.tensors[first:])
        ):
            listed = {*map(id, thing.parameters()), *map(id, walk.tensors[first:])}
            for path, it in unlisted_meta_tensors(thing, listed):
                tensor = walk.add_tensor(it)
                walk.link(
                    vertex,
                    path,
                    walk.add_tensor_vertex(tensor, Trait.INDEPENDENT, TypeName.TRANSIENT),
                )
        self._metrics += add_metrics(walk, vertex, thing, key, self._note_unmatched)
        return vertex

    def before_restore(self, restore: OngoingRestore, *, allocates: bool) -> None:
        self._restore = restore
        for module in self._by_key.values() if allocates else ():
            _detach_meta_caches(module)
            if isinstance(module, RNNBase) and any(it.is_meta for it in module.parameters()):
                self._empty_rnns.append(module)

    def after_restore(self, restore: OngoingRestore) -> None:
        for rnn in self._empty_rnns:  # cuDNN wants their weights in one block of memory.
            rnn.flatten_parameters()
        for metric in self._metrics:
            place_listed_counts(metric)
        self._zero.after_restore()
        self._wrapper_hooks.after_restore()
        watch_for_children(restore, self._by_key)

    def _unwrap(self, walk: Walk, module: Module) -> Module:
        self._wrapper_hooks.note(module, restoring=walk.restoring)
        return self._fsdp.unwrap(walk, module)

    def _loads_itself(self, module: Module, key: str) -> bool:
        return loads_itself(module) and not self._zero.overrules(module, key)

    def _note_unmatched(self, missing: Iterable[str], unused: Iterable[str]) -> None:
        self._restore.note_unmatched(missing, unused)

    def _note_meta_buffers(self, buffers: Iterable[Any]) -> None:
        self._has_meta_buffers |= any(it is not None and it.is_meta for it in buffers)

    def _add_scripted(
        self, walk: Walk, vertex: Ref, module: Module, place: tuple[str, str], parent: Module | None
    ) -> None:
        if isinstance(module, ScriptModule) and not isinstance(parent, ScriptModule):
            self._replaced_buffers |= add_assigned(walk, vertex, module, *place)

    def _add_entries(
        self, walk: Walk, vertex: Ref, module: Module, place: tuple[str, str], parent: Module | None
    ) -> None:
        key, path = place
        is_own = self._loads_itself(module, join(key, path))
        if not is_own:
            self._add_scripted(walk, vertex, module, place, parent)
            self._by_key[join(key, path)] = module
            children = all_children_of(module)
            self._note_meta_buffers(own_buffers(module).values())
        elif walk.restoring:
            walk.link(vertex, path, self._add_self_loading(walk, module, join(key, path)))
            return
        else:
            children = {}
            _add_scripted_within(walk, vertex, module, key, path)
        try:
            state = _own_entries(walk, module, path, walk.vertices[vertex].value, is_own=is_own)
        except Exception as error:  # noqa: BLE001 - It is raised, now or later.
            walk.link(vertex, path, walk.refuse(failure_at(join(key, path), error)))
            return

        averages = (
            it for it in (module.modules() if is_own else [module]) if isinstance(it, AveragedModel)
        )
        self._averages.update(id(it) for average in averages for it in average.parameters())
        parameters = dict(_keyed_parameters(module, join(key, path))) if is_own else {}
        walk.parameter_keys.add(parameters.items())
        for name, given in (state if is_own else self._fsdp.amend(module, state)).items():
            entry = self._zero.shown(given)
            edge, steady = join(path, name), id(entry) not in self._averages
            if name == EXTRA_STATE:
                load = module.set_extra_state
                child = walk.add_receiver(None, entry, join(key, edge), load, Role.LOADER)
            elif walk.restoring and join(key, edge) in self._replaced_buffers:
                replace = functools.partial(setattr, module, name)
                child = walk.add_receiver(None, entry, join(key, edge), replace)
            elif isinstance(entry, torch.Tensor):
                traits = entry_traits(
                    entry, steady=steady, is_parameter=join(key, edge) in parameters
                )
                walk.is_in_own_state_dict = is_own
                child = walk.visit_tensor(entry, join(key, edge), traits)
                walk.is_in_own_state_dict = False
            elif isinstance(entry, InParts):
                steady = self._averages.isdisjoint(map(id, own_parameters(module).values()))
                traits = TensorTrait.PARAMETER | TensorTrait.STEADY * steady
                traits |= TensorTrait.FROZEN * (not getattr(given, "requires_grad", True))
                child = walk.visit_tensor(entry, join(key, edge), traits)
            else:
                with walk.inside(state_dict=is_own):
                    child = walk.visit(entry, join(key, edge), None)
            walk.link(vertex, edge, child)
        for name in unset_buffers(module):
            unset = walk.add_vertex(Form.VALUE, Trait.OPTIONAL, TypeName.ABSENT)
            fill = functools.partial(fill_buffer, module, name)
            walk.vertices[unset].target = Target(None, fill, is_value=False)
            walk.link(vertex, join(path, name), unset)
        if children:
            self._add_children(walk, vertex, module, children, (key, path))

    def _add_children(
        self, walk: Walk, vertex: Ref, parent: Module, children: Any, place: tuple[str, str]
    ) -> None:
        key, path = place

        def add_any(child: Module, below: str, owner: Module) -> None:
            self._add_entries(walk, vertex, self._unwrap(walk, child), (key, below), owner)

        # Under averaging, FSDP or ZeRO, a parameter's treatment depends on other modules too.
        is_alone = not (self._averages or self._fsdp.is_in_use or self._zero.is_in_use)
        is_ordinary = self._is_ordinary if is_alone else lambda _: False
        by_key = self._by_key if walk.restoring else None
        Listing(walk, vertex, key, is_ordinary, add_any, by_key).add(parent, children, path)

    def _add_self_loading(self, walk: Walk, module: Module, key: str) -> Ref:
        if (seen := walk.find(module)) is not None:
            return seen
        names = Names(module)
        try:
            state, _ = own_state_dict(module, names)
        except Exception as error:  # noqa: BLE001 - It is raised, now or later.
            return walk.refuse(failure_at(key, error))
        mark_counts(walk, module, state)
        self._note_meta_buffers(module.buffers())
        vertex = walk.add_container(module, Form.MODULE, Trait.IDENTITY, role=Role.LOADER)
        walk.parameter_keys.add(_keyed_parameters(module, key))
        for name, entry in state.items():
            walk.is_in_own_state_dict = True
            with walk.inside(state_dict=not isinstance(entry, torch.Tensor | tuple), receivers=1):
                child = walk.visit(entry, join(key, name), None)
            walk.link(vertex, name, child)
        walk.is_in_own_state_dict = False
        _add_scripted_within(walk, vertex, module, key, "")

        def load(saved: Any) -> None:
            OwnLoad(module, key, names, self._restore).load(saved)

        walk.vertices[vertex].target = Target(state, load, is_value=False)
        return vertex


def _own_entries(
    walk: Walk, module: Module, path: str, versions: dict[str, Any], *, is_own: bool
) -> dict[str, Any]:
    """The module's entries, and its children's if it loads itself. Adds to `versions`."""
    if is_own:
        state, metadata = own_state_dict(module, Names(module))
        mark_counts(walk, module, state)
        versions.update((join(path, below), it) for below, it in versions_of(metadata).items())
        return state
    for hook in hooks_before_save(module).values():
        hook(module, f"{path}." if path else "", True)
    state = {}
    getattr(module, SAVE_OWN_ENTRIES)(state, "", True)
    versions[path] = version_of(module)
    for name in sorted(transient_names(module)):
        versions[join(path, name)] = TypeName.TRANSIENT
    return state


def _keyed_parameters(module: Module, key: str) -> KeyedParameters:
    """A state dict that the module makes itself may hold its parameters detached or copied."""
    names = Names(module)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        yield join(key, names.to_key(name)), parameter


def _add_scripted_within(walk: Walk, vertex: Ref, module: Module, key: str, path: str) -> None:
    for below, scripted in outermost_scripted(module):
        add_assigned(walk, vertex, scripted, key, join(path, Names(module).to_key(below)))


def _detach_meta_caches(module: Module) -> None:
    """weight_norm caches a result whose autograd graph would keep its parameters from changing."""
    for name, cached in vars(module).items():
        if isinstance(cached, torch.Tensor) and cached.is_meta and cached.grad_fn is not None:
            vars(module)[name] = cached.detach()
