"""Stored samples of objects. Every later version must pass these tests as they stand."""

import shutil

import pytest
import safetensors.torch
import torch

import torchcairn as tc
from helpers import ROOT, assert_same
from object_samples import new_kinds, released_objects
from subclasses import contents

DATA = ROOT / "tests" / "data"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_objects_that_the_first_release_stored_restore_strictly():
    live, expected = released_objects(0), released_objects(1)
    nest = dict(vars(live["nest"]))
    tc.restore(DATA / "first_release" / "objects", live)
    for name in ("Delegating", "Sharpness", "Counting", "with_hook"):
        for part in ("model", "opt"):
            assert_same(live[name][part].state_dict(), expected[name][part].state_dict())
    assert_same(live["progress"], expected["progress"])
    for name in ("inner", "model"):
        assert getattr(live["nest"], name) is nest[name]
        assert_same(nest[name].state_dict(), getattr(expected["nest"], name).state_dict())
    assert vars(live["nest"])["in"][0].n == 1


def test_a_sample_with_exposed_files(path):
    shutil.copytree(DATA / "exposed", path)
    tc.verify(path)
    weights = {"weight": torch.arange(6.0).reshape(2, 3)}
    assert_same(tc.load(path), {"model": weights, "moment": torch.ones(2)})
    tc.expose(path)  # It is stored without them.
    assert (path / "config.json").read_bytes() == b"{}"
    assert_same(safetensors.torch.load_file(path / "model.safetensors"), weights)


def test_a_sample_of_each_later_kind():
    tc.verify(DATA / "kinds")
    live, expected = new_kinds(0), new_kinds(1)
    tc.restore(DATA / "kinds", live)
    for name in ("coo", "csr", "quantized", "nested", "jagged", "subclass"):
        assert_same(contents(live[name]), contents(expected[name]))
    for name in ("progress", "registered", "transposed"):
        assert_same(vars(live[name]), vars(expected[name]))
    assert live["transposed"].basis.stride() == (1, 3)
    assert repr(live["values"]) == repr(expected["values"])
    assert_same(live["opt"].base.state_dict(), expected["opt"].base.state_dict())
    assert_same(live["model"].bias.grad, expected["model"].bias.grad)
    assert_same(live["keyed"][live["model"].weight], expected["model"].weight * 2)
    unpacked = (torch.ops.quantized.linear_unpack(it["packed"])[0] for it in (live, expected))
    assert_same(*map(contents, unpacked))
