"""The private classes through which the package calls C++."""

import ast
import gc
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import torchcairn as tc
from helpers import ROOT, assert_same
from torchcairn._native import calls, classes


def test_the_stubs_have_the_signatures_that_cpp_has():
    stub = ast.parse((ROOT / "python_shim/torchcairn/_native/classes.pyi").read_text())
    declared, static = {}, {}
    for owner in (it for it in stub.body if isinstance(it, ast.ClassDef)):
        for method in owner.body:
            names = ["_"] * len(method.args.posonlyargs) + [it.arg for it in method.args.args]
            if method.decorator_list:
                static[owner.name, method.name] = len(names)
            else:
                declared[owner.name, method.name] = names[1:]

    defined, types = {}, set()
    for schema in torch._C._jit_get_custom_class_schemas():
        owner = schema.arguments and re.search(
            r"torchcairn\._(\w+)$", str(schema.arguments[0].type)
        )
        if owner and schema.name not in {name for _, name in static}:
            names = [re.sub(r"_\d+$", "_", it.name) for it in schema.arguments[1:]]
            if not schema.name.startswith("option_"):  # Only their table lists the options.
                defined[owner[1], schema.name] = names
            types |= {(it.name, str(it.type)) for it in schema.arguments if it.name[0] != "_"}
    assert declared == defined
    assert len(types) == len(dict(types)), "a name has two types"
    for (owner, name), count in static.items():
        with pytest.raises(RuntimeError, match=f"at most {count} argument"):
            getattr(getattr(classes, owner), name)(*[None] * 20)


def test_only_a_call_that_can_block_starts_a_task(path, monkeypatch):
    handle = tc.save_async(path, {"x": 1, "y": 2})
    handle.wait()
    status = tc.restore(path, {"x": 0}, strict=False)
    manager = tc.Manager(path.with_name("run"), {})
    started = []
    monkeypatch.setattr(calls, "current_device", lambda: started.append(True))

    assert handle.done()
    assert not manager.should_stop
    assert (status.restored, status.unused) == (["x"], ["y"])
    assert "unused" in repr(status.assert_nontrivial_match().drop_pending())
    assert not started
    handle.wait()
    assert started


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("keep_last", 2.5),
        ("keep_last", True),
        ("keep_last", torch.tensor(2.5)),
        ("keep_last", np.float32(1.9)),
        ("overwrite", float("nan")),
        ("overwrite", -1),
        ("metric", 1),
        ("every_seconds", "soon"),
        ("reuse", "yes"),
        ("keep_best", 2**70),
        ("store_as", ["x"]),
        ("threads", [2]),
    ],
)
def test_a_wrong_type_is_named_before_anything_is_made(path, name, value):
    with pytest.raises(
        tc.InvalidArgumentError, match=rf"{name}: expected .*{re.escape(repr(value))}"
    ):
        tc.Manager(path, {}, **{name: value})
    assert not path.exists()


def test_keys_and_paths_that_are_not_utf8(tmp_path):
    path, key = tmp_path / "caf\udce9", "half \ud83d"
    with tc.Manager(path, {key: torch.ones(2), "other": 1}, store_as={key: torch.half}) as manager:
        manager.save(1, {key: 0.5})
    assert manager.path(1) == str(path / "1")
    assert tc.inspect(path / "1").metrics == {key: 0.5}
    live = {key + "!": torch.zeros(2)}
    assert tc.restore(path / "1", live, select=key, rename={key: key + "!"}).restored == [*live]
    assert_same(live, {key + "!": torch.ones(2)})


def test_a_call_keeps_no_state_alive_for_the_garbage_collector(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "n": tc.Value([1])}
    gc.collect()
    gc.disable()
    try:
        tc.save(path, state)
        handle = tc.save_async(path, state, overlap=True)
        handle.wait()
        status = tc.restore(path, state)
        watched = weakref.ref(model), weakref.ref(state["n"])
        del model, state
        assert [each() for each in watched] == [None, None]
    finally:
        gc.enable()
    assert handle.done()
    assert status.restored


def test_a_failed_restore_does_not_hold_the_tensors_of_a_meta_model(path):
    tc.save(path, {"model": torch.nn.LSTM(2, 2), "extra": 1})
    live = {"model": torch.nn.LSTM(2, 2, device="meta")}
    with pytest.raises(tc.MismatchError) as caught:
        tc.restore(path, live)
    assert tc.restore(path, live, strict=False).unused == ["extra"]
    assert caught.value.__traceback__
    assert not live["model"].weight_ih_l0.is_meta


def test_a_path_can_name_an_asset(path):
    tc.save(path, {}, assets={Path("a/b"): b"text"})
    assert tc.load_asset(path, Path("a/b")) == b"text"
