"""The ops and classes in scripted, frozen and serialized models."""

import copy
import enum
import io

import pytest
import torch

import torchcairn as tc
from abilities import needs_torchscript
from cpp_peer import run_peer
from helpers import ROOT, assert_same, data_files, small_model

pytestmark = needs_torchscript

ops = torch.ops.torchcairn
classes = torch.classes.torchcairn


def frozen(module):
    return torch.jit.freeze(module)


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    file.seek(0)
    return torch.jit.load(file)


class Shuffler(torch.nn.Module):
    """Equal calls with constant arguments, unused results and list literals tempt the optimizer."""

    def __init__(self, path):
        super().__init__()
        self.path = str(path)
        self.register_buffer("held", torch.zeros(2))

    def forward(self, x):
        before = ops.load_tensors(self.path, ["x"])[0]
        ops.save_tensors(self.path, ["x"], [x])
        after = ops.load_tensors(self.path, ["x"])[0]
        stale = self.held + 0
        ops.restore_tensors(self.path, ["x"], [self.held])
        fresh = self.held + 0
        ops.save_tensors(self.path, ["x"], [x + 1])
        return before, after, stale, fresh


@pytest.mark.parametrize("prepare", [lambda m: m, frozen, reloaded])
def test_no_call_is_dropped_folded_or_moved(path, prepare):
    ops.save_tensors(str(path), ["x"], [torch.ones(2)])
    module = prepare(torch.jit.script(Shuffler(path).eval()))

    for call in range(1, 5):  # The interpreter optimizes after the first few.
        results = module(torch.full((2,), 10.0 * call))
        assert [r[0].item() for r in results] == [
            10 * call - 9,
            10 * call,
            10 * call - 10,
            10 * call,
        ]
        assert tc.load(path)["x"][0] == 10 * call + 1


class SelfSaving(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.net = small_model(seed)
        self.head = torch.nn.Linear(8, 2)
        self.head.weight = self.net[3].weight
        self.handle = classes.SaveHandle()

    def forward(self, x):
        return self.net(x)

    @torch.jit.export
    def write(self, path: str):
        ops.save(path, self)

    @torch.jit.export
    def write_later(self, path: str):
        self.handle = ops.save_async(path, self)

    @torch.jit.export
    def read(self, path: str):
        return ops.restore(path, self)

    @torch.jit.export
    def probe(self, _: str):
        self.training = False
        return float(self.head.bias[0] + self.net[0].weight[0, 0])


def test_a_scripted_module_and_its_eager_twin_share_checkpoints(path):
    eager, scripted = SelfSaving(0), reloaded(torch.jit.script(SelfSaving(1)))
    eager(torch.randn(6, 4))
    tc.save(path, eager)
    assert scripted.read(str(path)) == ([], [], [])
    assert_same(dict(scripted.state_dict()), dict(eager.state_dict()))

    for save in (scripted.write, lambda path: tc.save(path, scripted)):
        scripted(torch.randn(6, 4))
        save(str(path))
        tc.restore(path, eager)
        assert_same(dict(eager.state_dict()), dict(scripted.state_dict()))

    other = torch.jit.script(SelfSaving(2))
    tc.restore(path, other)
    assert_same(dict(other.state_dict()), dict(eager.state_dict()))


def test_a_model_restores_and_saves_itself_without_python(tmp_path, path):
    eager = SelfSaving(0)
    torch.jit.save(torch.jit.script(SelfSaving(1)), tmp_path / "model.pt")
    failed = run_peer("call", tmp_path / "model.pt", path, "read", check=False)
    assert failed.stderr.startswith("torchcairn.NotFoundError")
    tc.save(path, eager)
    files = data_files(path)

    # It exits without waiting for the save.
    result = run_peer("call", tmp_path / "model.pt", path, "read", "probe", "write_later")

    assert float(result.stdout.splitlines()[1]) == eager.probe("")
    assert data_files(path) != files
    assert_same(dict(tc.load(path)), dict(eager.state_dict()))


def test_a_model_with_a_save_in_flight_is_serialized_once_that_is_durable(path):
    scripted = torch.jit.script(SelfSaving())
    scripted.write_later(str(path))
    assert reloaded(scripted).handle.done()
    tc.verify(path)


def test_a_part_of_a_training_checkpoint_restores_into_a_module(path):
    model, scripted = small_model(0), torch.jit.script(small_model(1)[:3])
    tc.save(path, {"model": model, "epoch": 1})
    status = ops.restore(str(path), scripted, False, ["model"], {"model": ""})
    assert status == ([], ["3.bias", "3.weight"], [])
    assert_same(dict(scripted.state_dict()), dict(model[:3].state_dict()))


def test_a_frozen_module_says_that_it_has_no_state(path):
    scripted = torch.jit.script(SelfSaving().eval())
    scripted.write(str(path))
    module = frozen(torch.jit.script(small_model().eval()))

    for call in (ops.save, ops.restore):
        with pytest.raises(RuntimeError, match=r"UnsupportedError.*before freezing"):
            call(str(path), module)
    with pytest.raises(RuntimeError, match="before freezing"):
        torch.jit.freeze(scripted, ["write"]).write(str(path))
    assert "head.bias" in tc.load(path)


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_are_refused_by_name(path):
    quantized = torch.ao.quantization.quantize_dynamic(small_model(), {torch.nn.Linear})
    with pytest.raises(RuntimeError, match=r"'0\._packed_params.*before quantizing"):
        ops.save(str(path), torch.jit.script(quantized))
    assert not path.exists()


def test_values_are_saved_and_read_but_never_assigned_in_vain(path):
    @torch.jit.script
    def next_epoch(path: str):
        epoch = ops.load_value(path, "0.epoch")
        assert isinstance(epoch, int)
        return epoch + 1

    saved = ({"epoch": 3}, [0.5, 0.25], torch.ones(2))
    ops.save(str(path), saved)
    assert_same(tc.load(path), saved)
    assert next_epoch(str(path)) == 4
    assert ops.load_value(str(path), "1") == [0.5, 0.25]

    weight = torch.zeros(2)
    with pytest.raises(RuntimeError, match=r"0\.epoch: saved 3.*load_value"):
        ops.restore(str(path), ({"epoch": 0}, saved[1], weight))
    assert not weight.any()
    ops.restore(str(path), (*saved[:2], weight))
    assert weight.all()
    with pytest.raises(RuntimeError, match="NotFoundError"):
        ops.load_value(str(path), "epoch")


class Learner(torch.nn.Module):
    def __init__(self, directory):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.manager = classes.Manager(
            str(directory), keep_last=2, keep_best=1, metric="score", mode="max"
        )

    @torch.jit.export
    def run(self, steps: str):
        last = self.manager.restore(self)
        first = 0 if last is None else last + 1
        for step in range(first, first + int(steps)):
            self.total += step
            self.manager.save(step, self, {"score": -abs(step - 1.0)})
        self.manager.wait()
        return self.manager.steps()


def test_a_manager_in_a_model_carries_a_run_from_python_to_cpp_and_back(tmp_path, path):
    scripted = torch.jit.script(Learner(path))
    torch.jit.save(copy.deepcopy(scripted), tmp_path / "model.pt")
    assert not path.exists()

    assert scripted.run("3") == [1, 2]
    assert run_peer("call", tmp_path / "model.pt", "3", "run").stdout == "[1, 4, 5]\n"

    eager = Learner(path)
    assert tc.Manager(path, eager).restore() == 5
    assert eager.total == 15
    assert (eager.manager.best_step(), eager.manager.latest_step()) == (1, 5)
    assert eager.manager.path(4) == str(path / "4")


class Masked(torch.nn.Module):
    def __init__(self, *, persistent=False):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)
        self.register_buffer("mask", torch.ones(4), persistent=persistent)
        self.epoch, self.scale = 0, 1.0

    def forward(self, x):
        return self.head(self.body(x) * self.mask) * self.scale


@pytest.mark.parametrize("restore", [tc.restore, lambda path, it: ops.restore(str(path), it)])
def test_a_buffer_that_is_not_persistent_is_neither_missing_nor_unused(tmp_path, restore):
    eager, scripted = Masked(), torch.jit.script(Masked())
    tc.save(tmp_path / "eager", eager)
    restore(tmp_path / "eager", scripted)
    assert_same(scripted.head.weight.data, eager.head.weight.data)
    assert tc.load(tmp_path / "eager")._metadata == eager.state_dict()._metadata

    tc.save(tmp_path / "scripted", scripted)
    tc.restore(tmp_path / "scripted", Masked()).assert_consumed()
    tc.save(tmp_path / "part", Masked(persistent=True), exclude="mask")
    with pytest.raises((tc.MismatchError, RuntimeError), match=r"missing +1 +mask"):
        restore(tmp_path / "part", scripted)


def test_a_submodule_that_freezing_preserved_is_saved(path):
    a, b = (torch.jit.freeze(torch.jit.script(Masked().eval()), ["head"]) for _ in range(2))
    tc.save(path, a)
    assert sorted(tc.inspect(path).tensors) == ["head.bias", "head.weight"]
    tc.restore(path, b)
    assert_same(b.head.weight.data, a.head.weight.data)


def test_the_op_assigns_plain_attributes_that_were_saved(path):
    weights, scripted = Masked(persistent=True).state_dict(), torch.jit.script(Masked())
    tc.save(path, {**weights, "epoch": 3, "scale": 2})
    ops.restore(str(path), scripted)
    assert (scripted.epoch, scripted.scale) == (3, 2.0)
    tc.save(path, {**weights, "epoch": 0.5, "scale": 4.0})
    with pytest.raises(RuntimeError, match="the attribute's type is int"):
        ops.restore(str(path), scripted)
    assert scripted.scale == 2.0


class Mood(enum.Enum):
    CALM = 1
    BOLD = 2


def remember(items: list[float], item: float):
    items.append(item)


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.unit = 0, 1


class Explorer(torch.nn.Module):
    returns: list[float]
    frames: dict[int, list[torch.Tensor]]
    best: tuple[int, str] | None

    def __init__(self):
        super().__init__()
        self.tally, self.mood, self.total = Tally(), Mood.CALM, torch.zeros(1)
        self.returns, self.frames, self.best, self.sizes = [], {0: []}, None, [1, 2]
        self.register_buffer("trail", torch.zeros(0))

    @torch.jit.export
    def explore(self):
        self.tally.calls += self.tally.unit
        self.mood = Mood.BOLD
        self.total.add_(self.sizes[1])
        remember(self.returns, 0.5)
        for frames in self.frames.values():
            frames.append(self.total.clone())
        self.best = (self.tally.calls, "x")
        self.trail = torch.cat([self.trail, self.total])


def explored(module):
    names = "mood", "total", "returns", "frames", "best", "trail"
    return {name: getattr(module, name) for name in names} | {"calls": module.tally.calls}


@pytest.mark.parametrize("save", [tc.save, lambda path, it: ops.save(str(path), it)])
@pytest.mark.parametrize("restore", [tc.restore, lambda path, it: ops.restore(str(path), it)])
def test_attributes_that_methods_change_come_back(tmp_path, path, save, restore):
    saved, live = torch.jit.script(Explorer()), torch.jit.script(Explorer())
    save(tmp_path / "fresh", saved)
    saved.explore()
    saved.explore()
    save(path, saved)
    live.sizes, live.tally.unit = [3, 4], 5

    restore(path, live)
    assert_same(explored(live), explored(saved))
    assert (live.sizes, live.tally.unit) == ([3, 4], 5)
    restore(tmp_path / "fresh", live)
    assert_same(explored(live), explored(Explorer()))

    tc.restore(tmp_path / "fresh", Explorer()).assert_consumed()
    assert list(tc.load_inference(path)) == ["trail"]
    tc.save(path, Explorer())
    restore(path, saved)
    assert saved.tally.calls == 2


def test_a_scripted_part_of_an_eager_module_keeps_its_attributes(path):
    saved, live = (torch.nn.Sequential(torch.jit.script(Explorer())) for _ in range(2))
    saved[0].explore()
    tc.save(path, {"model": saved})
    tc.restore(path, {"model": live})
    assert_same(explored(live[0]), explored(saved[0]))
    part = torch.jit.script(Explorer())
    tc.restore(path, part, select="model.0", rename={"model.0": ""})
    assert_same(explored(part), explored(saved[0]))


class Ledger:
    def __init__(self):
        self.entries = torch.jit.annotate(list[float], [])


class Entangled(torch.nn.Module):
    first: list[int]
    second: list[int]

    def __init__(self):
        super().__init__()
        self.register_buffer("whole", torch.zeros(2))
        self.part = self.whole[:1]
        self.grid, self.row = torch.zeros(2, 2), torch.zeros(2)
        self.fixed = torch.zeros(3)
        self.window, self.corner = self.fixed[1:], self.grid[1, 1:]
        self.first, self.second, self.mean = [], [], torch.zeros(2)
        self.ledger, self.dice = Ledger(), torch.Generator().manual_seed(1)

    def forward(self):
        if len(self.first) == 0:
            self.second, self.row = self.first, self.grid.t()[0]
        self.first.append(1)
        self.ledger.entries.append(0.5)
        self.part.add_(1)
        self.window.add_(2)
        self.grid.add_(torch.rand([2, 2], generator=self.dice))
        normed = torch.nn.functional.batch_norm(self.grid, self.mean, torch.ones(2), training=True)
        counts = torch.tensor([len(self.second), len(self.ledger.entries)])
        return torch.cat(
            [self.whole, self.row, self.corner, self.fixed, self.mean, normed[0], counts]
        )


@pytest.mark.filterwarnings("ignore:.*checkpoints leave out")
@pytest.mark.parametrize("save", [tc.save, lambda path, it: ops.save(str(path), it)])
@pytest.mark.parametrize("restore", [tc.restore, lambda path, it: ops.restore(str(path), it)])
def test_attributes_share_what_they_shared(path, save, restore):
    saved = torch.jit.script(Entangled())
    saved()
    save(path, saved)
    expected = [saved(), saved()]
    for live in (torch.jit.script(Entangled()), saved):
        restore(path, live)
        assert_same([live(), live()], expected)


def test_an_export_has_no_attributes(tmp_path, path):
    tc.save(path, {"model": torch.jit.script(Explorer())})
    tc.export(path, tmp_path / "weights")
    assert list(tc.load(tmp_path / "weights")) == ["trail"]


@pytest.mark.parametrize("restore", [tc.restore, lambda path, it: ops.restore(str(path), it)])
def test_the_stored_attributes_still_restore(restore):
    unbroken, live = torch.jit.script(Entangled()), torch.jit.script(Entangled())
    unbroken()
    restore(ROOT / "tests/data/variables/scripted", live)
    torch.testing.assert_close(live(), unbroken())  # Processors round the batch norm differently.
