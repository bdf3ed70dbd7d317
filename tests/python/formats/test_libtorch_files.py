"""What torch::save, torch.jit.save and torch.export.save write."""

import importlib
import json
import logging
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import torchcairn as tc
from abilities import needs_torchscript
from cpp_peer import run_peer, run_program
from helpers import LIBRARY, ROOT, assert_same, small_model

PEER = ROOT / "build" / "tests" / "cpp" / "interop" / "libtorch_peer"
SAMPLES = ROOT / "tests" / "data" / "libtorch"
COMMAND = LIBRARY.parents[1] / "bin" / "torchcairn"
OPTIMIZERS = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "LBFGS"]

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
needs_weight_records = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="torch.export pickles its weights"
)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    directory = tmp_path_factory.mktemp("libtorch")
    run_peer("write", directory, *OPTIMIZERS, peer=PEER)
    run_peer("resume", directory, *OPTIMIZERS, peer=PEER)
    return directory


def scripted(module, path, **options):
    torch.jit.save(torch.jit.script(module), path, **options)
    return path


def exported(module, path, *inputs):
    torch.export.save(torch.export.export(module, inputs), path)
    return path


def repacked(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """With the right checksums. A record goes if `change` returns None."""
    target = path.with_name("repacked" + path.suffix)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            if (data := change(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, data)
    return target


def expected_tensors():
    grid = torch.arange(24).view(2, 3, 4)
    views = [grid.permute(2, 0, 1), grid[1], grid[:, :, 1::2], grid[0, 0].expand(3, 4)]
    return [*views, grid.bfloat16(), grid[1, 2, 3], torch.empty(0, 2)]


class Mixed(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.layers = nn.ModuleDict({"é x": nn.LSTM(2, 2), "norm": nn.BatchNorm1d(3)})
        self.register_buffer("part", torch.randn(4, 6)[1:, 2:5])
        self.register_buffer("empty", torch.zeros(0))
        for dtype in (torch.bool, torch.int8, torch.float16, torch.float8_e4m3fn, torch.cdouble):
            self.register_buffer("as_" + str(dtype)[6:], (torch.rand(3) * 9).to(dtype))

    def forward(self, x):
        return self.head(self.embed(x))


class Extras(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.table = torch.ones(2)
        self.calls = 3

    def forward(self, x):
        return self.linear(x) * self.table


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    @torch.jit.export
    def __getstate__(self):
        return {"weight": self.weight * 2}

    @torch.jit.export
    def __setstate__(self, state: dict[str, torch.Tensor]):
        self.weight = state["weight"] / 2
        self.training = False

    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_cpp_resumes_from_torch_save_bit_for_bit(written, name):
    assert_same(tc.load(written / f"{name}-resumed"), tc.load(written / f"{name}-5"))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_python_gets_what_a_checkpoint_of_the_same_objects_gives(written, name):
    def fresh(seed):
        model = small_model(seed)
        return {"model": model, "optimizer": getattr(torch.optim, name)(model.parameters())}

    state, expected = fresh(1), fresh(2)
    for key, thing in state.items():
        tc.restore(written / f"{name}-{key}.pt", thing)
    tc.restore(written / f"{name}-3", expected)

    assert expected["optimizer"].state
    for key, thing in state.items():
        assert_same(thing.state_dict(), expected[key].state_dict())


def test_another_optimizer_refuses_the_file(written):
    with pytest.raises(tc.MismatchError, match="betas"):
        tc.restore(written / "Adam-optimizer.pt", torch.optim.SGD(small_model().parameters()))
    with pytest.raises(tc.MismatchError):
        tc.restore(written / "Adam-optimizer.pt", torch.optim.Adam(small_model()[0].parameters()))


@needs_torchscript
def test_a_cpp_module_restores_into_a_scripted_one(written):
    model = torch.jit.script(small_model(1))
    tc.restore(written / "Adam-model.pt", model)
    assert_same(dict(model.state_dict()), dict(tc.load(written / "Adam-3")["model"]))


def test_an_archive_of_archives_is_a_nest(written):
    def fresh():
        model = small_model(1)
        groups = [{"params": model[i].parameters()} for i in (0, 3)]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}

    state = {**fresh(), "epoch": 0, "name": "", "losses": [], "best": torch.zeros(3)}
    tc.restore(written / "nest.pt", state)
    tc.restore(written / "nest", expected := fresh())

    for key, thing in expected.items():
        assert_same(state[key].state_dict(), thing.state_dict())
    assert [group["lr"] for group in state["optimizer"].param_groups] == [0.01, 0.5]
    assert list(state["optimizer"].state_dict()["state"]) == [1, 2, 3]
    assert [state[key] for key in ("epoch", "name", "losses")] == [-70000, "first", [0.5, 0.25]]
    assert state["best"].tolist() == [0, 1, 2]
    assert_same(dict(tc.load_inference(written / "nest.pt")), dict(state["model"].state_dict()))


def test_tensors_are_a_list(written):
    assert_same(tc.load(written / "tensors.pt"), expected_tensors())
    assert_same(tc.load(SAMPLES / "tensors.pt"), expected_tensors())
    listed, alone = torch.zeros(2, 2, 3, 4, dtype=torch.int64)
    tc.restore(written / "tensor.pt", [listed])
    tc.restore(written / "tensor.pt", alone, rename={"0": ""})
    assert listed.flatten().tolist() == alone.flatten().tolist() == list(range(24))


def test_rows_of_a_view_can_be_read():
    with tc.open(SAMPLES / "tensors.pt") as checkpoint:
        for number, expected in enumerate(expected_tensors()[:5]):
            assert_same(checkpoint[str(number)][1:3], expected[1:3])


def test_the_command_needs_no_python(written, tmp_path):
    def command(*words):
        return run_program(COMMAND, *words, env={"PATH": str(tmp_path)}).stdout

    assert command("verify", written / "nest.pt").startswith("ok")
    assert json.loads(command("show", written / "nest.pt", "--json"))["format"] == "torchscript"
    command("convert", written / "nest.pt", tmp_path / "ck")
    assert_same(tc.load(tmp_path / "ck"), tc.load(written / "nest.pt"))


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(scripted, marks=needs_torchscript),
        pytest.param(
            lambda model, path: exported(model, path, torch.tensor([1])), marks=needs_weight_records
        ),
    ],
    ids=["torchscript", "pt2"],
)
def test_a_model_restores_strictly_and_converts(tmp_path, write):
    saved, live = Mixed(0), Mixed(1)
    path = write(saved, tmp_path / "model.pt2")
    tc.restore(path, live)
    tc.convert(path, tmp_path / "ck")
    tc.verify(path)

    assert_same(live.state_dict(), saved.state_dict())
    for loaded in (tc.load(path), tc.load(tmp_path / "ck")):
        assert_same(dict(loaded), dict(saved.state_dict()))
        assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    with torch.device("meta"):
        conv = nn.Conv2d(3, 4, 2)
    tc.restore(path, {"conv": conv}, select="conv")
    assert conv.weight.stride() == saved.conv.weight.stride() == (12, 1, 6, 3)


@needs_torchscript
def test_a_traced_module_opens(tmp_path):
    saved, live = small_model(0).eval(), small_model(1)
    torch.jit.save(torch.jit.trace(saved, torch.ones(2, 4)), tmp_path / "traced.pt")
    tc.restore(tmp_path / "traced.pt", live)
    assert_same(live.state_dict(), saved.state_dict())


@needs_torchscript
def test_views_larger_than_the_budget_are_read_in_parts(tmp_path):
    module = nn.Module()
    whole = torch.randn(3, 700, 900)
    views = [whole, whole.permute(2, 0, 1), whole[:, ::3, 5::2], whole[0, 0].expand(2000, 900)]
    for number, view in enumerate(views):
        module.register_buffer(f"view{number}", view)
    loaded = tc.load(scripted(module, tmp_path / "a.pt"), memory_budget=1 << 20)
    assert [torch.equal(*pair) for pair in zip(loaded.values(), views, strict=True)] == [True] * 4


@needs_torchscript
def test_a_conversion_holds_no_whole_tensor(tmp_path):
    module = nn.Module()
    module.register_buffer("large", torch.ones(8192, 8192).t())
    path = scripted(module, tmp_path / "a.pt")
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    words = [COMMAND, "convert", path, tmp_path / "ck", "--memory", "16MiB"]
    kilobytes = subprocess.check_output([sys.executable, "-c", measure, *words]).split()[-1]
    assert int(kilobytes) < 100_000
    assert tc.inspect(tmp_path / "ck").tensors.keys() == {"large"}


@needs_torchscript
def test_what_is_no_state_is_listed(tmp_path, caplog):
    path = scripted(Extras(), tmp_path / "a.pt", _extra_files={"notes.txt": "hello"})
    with caplog.at_level(logging.WARNING):
        tc.restore(path, Extras())
    assert "'table'" in caplog.text

    left_out = tc.convert(path, tmp_path / "ck").left_out
    assert left_out.keys() == {"table", "[attributes]", "[code]", "[extra file notes.txt]"}
    assert "'calls'" in left_out["[attributes]"]


@needs_torchscript
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Packs, "only its own code"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, dtype=torch.cfloat).conj(), "conjugated"),
        (lambda: torch.ones(2, device="meta"), "without data"),
    ],
)
def test_what_cannot_be_read_blocks_only_its_key(tmp_path, make, reason):
    module, odd = nn.ModuleDict({"linear": nn.Linear(2, 2)}), make()
    (module.register_buffer if torch.is_tensor(odd) else module.add_module)("odd", odd)
    path = scripted(module, tmp_path / "a.pt")

    with pytest.raises(tc.UnsupportedError, match=f"'odd'.*{reason}"):
        tc.load(path)
    assert_same(tc.load(path, exclude="odd")["linear.weight"], module.linear.weight.detach())
    with pytest.raises(tc.UnsupportedError, match=f"'odd'.*{reason}"):
        tc.convert(path, tmp_path / "ck")
    tc.convert(path, tmp_path / "ck", exclude="odd")
    assert tc.load(tmp_path / "ck").keys() == {"linear.weight", "linear.bias"}


@needs_torchscript
def test_frozen_and_self_packing_modules_are_refused(tmp_path):
    torch.jit.save(torch.jit.freeze(torch.jit.script(small_model().eval())), tmp_path / "frozen.pt")
    with pytest.raises(tc.UnsupportedError, match=r"frozen\.pt.*before freezing"):
        tc.load(tmp_path / "frozen.pt")
    with pytest.raises(tc.UnsupportedError, match=r"a\.pt.*Packs"):
        tc.load(scripted(Packs(), tmp_path / "a.pt"))


@needs_weight_records
def test_constants_of_an_exported_program_are_listed(tmp_path):
    module = Extras()
    path = exported(module, tmp_path / "a.pt2", torch.ones(2))
    assert tc.convert(path, tmp_path / "ck").left_out.keys() == {"table", "[code]"}
    assert_same(dict(tc.load(path)), dict(module.state_dict()))


@needs_weight_records
def test_several_exported_programs_go_by_their_names(tmp_path):
    package_pt2 = importlib.import_module("torch.export.pt2_archive._package").package_pt2
    modules = {"encoder": nn.Linear(2, 3), "decoder": nn.Linear(2, 1)}
    programs = {name: torch.export.export(it, (torch.ones(2),)) for name, it in modules.items()}
    package_pt2(str(tmp_path / "a.pt2"), exported_programs=programs)
    live = {"encoder": nn.Linear(2, 3), "decoder": nn.Linear(2, 1)}
    tc.restore(tmp_path / "a.pt2", live)
    for name, module in modules.items():
        assert_same(live[name].state_dict(), module.state_dict())


@needs_weight_records
def test_an_exported_archive_that_is_not_as_expected_is_refused(tmp_path):
    path = exported(nn.Linear(2, 2), tmp_path / "a.pt2", torch.ones(2))

    def load_with(record, change):
        return tc.load(repacked(path, lambda name, data: change(data) if record in name else data))

    with pytest.raises(tc.VersionError, match="version '1'"):
        load_with("archive_version", lambda _: b"1")
    with pytest.raises(tc.CorruptionError, match="list of weights"):
        load_with("weights_config", lambda data: data[:-2])
    with pytest.raises(tc.CorruptionError, match="'bias' does not lie within"):
        load_with("weights/weight_", lambda data: data[:-1])
    with pytest.raises(tc.UnsupportedError, match="without data"):
        load_with("weights/weight_", lambda _: b"")


def test_a_repacked_archive_opens_or_says_why_not(tmp_path):
    path = shutil.copy(SAMPLES / "tensors.pt", tmp_path / "a.pt")
    assert_same(tc.load(repacked(path)), expected_tensors())
    assert_same(tc.load(repacked(path, compression=zipfile.ZIP_DEFLATED)), expected_tensors())
    with pytest.raises(tc.CorruptionError, match="lacks the record 'data/0'"):
        tc.load(repacked(path, lambda name, data: None if name == "data/0" else data))


def test_a_pickle_runs_nothing_and_may_contain_itself(tmp_path):
    path = shutil.copy(SAMPLES / "tensors.pt", tmp_path / "a.pt")

    def load_attribute(pickled):
        whole = b"\x80\x02c__torch__\nModule\n)\x81}(X\x01\0\0\0x" + pickled + b"ub."
        return tc.load(repacked(path, lambda name, data: whole if name == "data.pkl" else data))

    folder = bytes(tmp_path / "made")
    assert load_attribute(b"K\x07") == {"x": 7}
    with pytest.raises(tc.UnsupportedError, match=r"'x'.*os\.mkdir"):
        load_attribute(b"cos\nmkdir\nX" + len(folder).to_bytes(4, "little") + folder + b"\x85R")
    assert not (tmp_path / "made").exists()
    nest = load_attribute(b"]q\x00(h\x00e")["x"]
    assert nest[0] is nest
    with pytest.raises(tc.UnsupportedError, match="nests too deeply"):
        load_attribute(b"]" * 300 + b"a" * 299)


def test_a_damaged_tensor_is_named_and_changes_nothing(written, tmp_path):
    data = bytearray((written / "Adam-model.pt").read_bytes())
    last = tc.load(written / "Adam-model.pt")["3.bias"]
    data[data.index(last.numpy().tobytes())] ^= 1
    (tmp_path / "a.pt").write_bytes(data)

    model = small_model(1)
    with pytest.raises(tc.CorruptionError, match=r"a\.pt.*'3\.bias'.*checksum"):
        tc.restore(tmp_path / "a.pt", model)
    assert_same(model.state_dict(), small_model(1).state_dict())


def test_no_changed_byte_gives_other_tensors(tmp_path):
    data, path, noticed = (SAMPLES / "tensors.pt").read_bytes(), tmp_path / "a.pt", 0
    for at in range(0, len(data), 3):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        try:
            assert_same(tc.load(path), expected_tensors())
        except tc.CorruptionError:
            noticed += 1
    assert noticed > len(data) // 9


def test_verify_checks_the_records_that_no_read_needs(tmp_path):
    data = (SAMPLES / "tensors.pt").read_bytes()
    with zipfile.ZipFile(SAMPLES / "tensors.pt") as archive:
        identity = archive.read("tensors/.data/serialization_id")
    (tmp_path / "a.pt").write_bytes(data.replace(identity, b"x" * len(identity)))
    tc.load(tmp_path / "a.pt")
    with pytest.raises(tc.CorruptionError, match="serialization_id"):
        tc.verify(tmp_path / "a.pt")


@pytest.mark.parametrize("share", [0.1, 0.5, 0.999])
def test_a_file_that_is_cut_short_is_damaged(tmp_path, share):
    data = (SAMPLES / "nest.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(data[: int(len(data) * share)])
    with pytest.raises(tc.CorruptionError, match=r"a\.pt.*cut short"):
        tc.load(tmp_path / "a.pt")


@pytest.mark.parametrize("to", ["torchscript", "pt2"])
def test_these_formats_are_not_written(tmp_path, to):
    with pytest.raises(tc.CheckpointError, match="does not write"):
        tc.convert(SAMPLES / "tensors.pt", tmp_path / "out", to=to)
    assert not (tmp_path / "out").exists()
