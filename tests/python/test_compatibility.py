"""What a release stored. Every later version must pass these tests as they stand."""

import random
import re
import shutil
import zipfile

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import format_1
import torchcairn as tc
from abilities import needs_torchscript
from cpp_peer import run_peer
from format_1 import counting, trained
from helpers import ROOT, assert_same
from ranks import run_ranks

STORED = ROOT / "tests" / "data" / "format_1"


def assert_trained(state, first):
    for name, expected in trained(first).items():
        assert_same(state[name].state_dict(), expected.state_dict())


def test_all_of_format_1_verifies():
    checkpoints = [manifest.parent for manifest in STORED.rglob("manifest.pb")]
    assert len(checkpoints) == 8
    for checkpoint in checkpoints:
        tc.verify(checkpoint)


def test_a_single_checkpoint():
    expected = format_1.plain_state()
    loaded = tc.load(STORED / "single", select=list(expected))
    assert loaded.pop("deque").maxlen == expected.pop("deque").maxlen
    assert_same(loaded, expected)
    assert loaded["tied"]["a"] is loaded["tied"]["b"]
    assert loaded["tied"]["c"] is loaded["tied"]["d"]

    tc.restore(STORED / "single", live := trained(0), select=list(live))
    assert_trained(live, 1)
    info = tc.inspect(STORED / "single")
    assert (info.metadata, info.inference) == (format_1.METADATA, "model")
    assert info.tensors["narrow"].stored_dtype == torch.bfloat16
    assets = {name: tc.load_asset(STORED / "single", name) for name in info.assets}
    assert assets == format_1.ASSETS


def restore_columns(_rank):
    mesh = init_device_mesh("cpu", (3,))
    state = trained(0) | {"cursor": tc.PerRank(-1, resize="wrap")}
    for name, shape in {"grid": (5, 7), "rows": (3, 2), "fused": (8, 2)}.items():
        state[name] = distribute_tensor(torch.zeros(shape), mesh, [Shard(1)])
    tc.restore(STORED / "sharded", state)
    for name in ("grid", "rows", "fused"):
        assert_same(state[name].full_tensor(), counting(*state[name].shape))
    assert_trained(state, 4)
    return state["cursor"].value


def test_a_sharded_checkpoint():
    assert run_ranks(3, restore_columns) == [0, 10, 20]
    loaded = tc.load(STORED / "sharded")
    assert_same(loaded["grid"], counting(5, 7))
    assert loaded["cursor"] == {0: 0, 1: 10, 2: 20, 3: 30}
    layout = tc.inspect(STORED / "sharded").tensors["grid"].layout
    assert layout == "[Shard(0), Shard(1)] on dp=2,tp=2"


def test_a_run_resumes_and_goes_on(path):
    def draws():
        return torch.rand(()).item(), random.random(), np.random.random()

    format_1.seed_generators()
    expected = draws()

    shutil.copytree(STORED / "run", path)
    state = trained(0) | {"rng": tc.RNG()}
    with tc.Manager(path, state, keep_last=1, keep_best=1, metric="loss") as manager:
        assert (manager.steps(), manager.best_step()) == ([10, 20, 30], 20)
        assert tc.inspect(manager.path(30)).resumed_from == 20
        assert (manager.restore(), manager.recovery) == (30, (31, 5))
        assert draws() == expected
        assert_trained(state, 30)
        manager.save(31, {"loss": 5})
    assert manager.steps() == [20, 31]


def test_nested_loops_go_on(path):
    shutil.copytree(STORED / "loops", path)
    with tc.Manager(path, {}) as manager:
        left = [(f, epoch) for f in manager.epochs(2, name="fold") for epoch in manager.epochs(3)]
    assert left == [(1, 1), (1, 2)]


@needs_torchscript
@pytest.mark.parametrize("method", format_1.RESULTS)
def test_a_serialized_model_runs_in_python(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert getattr(torch.jit.load(STORED / "model.pt"), method)("ck") == format_1.RESULTS[method]


@pytest.mark.parametrize("method", format_1.RESULTS)
def test_a_serialized_model_runs_in_cpp(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run_peer("call", STORED / "model.pt", "ck", method).stdout
    assert printed == f"{format_1.RESULTS[method]}\n"


@needs_torchscript
def test_a_serialized_manager_with_an_overhead(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step, *_, written, shared = torch.jit.load(STORED.parent / "costs/model.pt")(3)
    assert (step, written // 1000, shared) == (3, 4, 0)


def public_ops_and_methods():
    for schema in torch._C._jit_get_all_schemas():
        if re.match("torchcairn::[a-z]", schema.name):
            yield schema.name.removeprefix("torchcairn::")
    for schema in torch._C._jit_get_custom_class_schemas():
        is_of_public_class = any(
            re.search(r"torchcairn\.[A-Z]", str(it.type)) for it in schema.arguments[:1]
        )
        if is_of_public_class and not schema.name.startswith("_"):
            yield schema.name


def test_the_serialized_models_call_every_public_op_and_method():
    code = ""
    for model in STORED.parent.glob("*/model.pt"):
        with zipfile.ZipFile(model) as archive:
            sources = [name for name in archive.namelist() if name.endswith(".py")]
            code += "".join(archive.read(name).decode() for name in sources)
    called = set(public_ops_and_methods())
    assert len(called) > 30
    assert {name for name in called if f".{name}(" not in code} == set()


def test_a_trimmed_copy_with_published_forms(tmp_path):
    run = STORED.parent / "trimmed"
    with tc.Manager(run, {}, read_only=True) as manager:
        assert manager.steps() == [1, 2]
    with pytest.raises(tc.MismatchError, match="'slots' has been trimmed"):
        tc.restore(run, {"slots": torch.zeros(2)}, step=1, strict=False)
    tc.export(run, tmp_path / "out", step=1)
    expert = tc.load(tmp_path / "out")["model.layers.0.block_sparse_moe.experts.1.w3.weight"]
    assert expert.tolist() == [[18, 19], [20, 21], [22, 23]]
