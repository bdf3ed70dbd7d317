"""Bad input gets a clear error and loses nothing."""

import os
import pickle
import re

import pytest
import torch

import torchcairn as tc
from helpers import assert_same, data_files, flip_data_bit, run_python

READERS = [tc.load, tc.inspect, tc.verify, lambda path: tc.restore(path, {})]


@pytest.mark.parametrize("read", READERS)
def test_a_missing_path(path, read):
    with pytest.raises(tc.NotFoundError, match=re.escape(str(path))):
        read(path)
    path.mkdir()
    with pytest.raises(tc.NotFoundError, match="manifest"):
        read(path)


def test_a_file_where_a_directory_belongs(path):
    path.write_text("notes")
    for destination in (path, path / "below"):
        with pytest.raises(tc.AlreadyExistsError, match="is a file"):
            tc.save(destination, {})
    with pytest.raises(tc.FormatError, match="is a file"):
        tc.load(path)
    assert path.read_text() == "notes"


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.pb", "model.safetensors"])
def test_a_directory_that_is_no_checkpoint_is_never_wiped(path, name):
    path.mkdir()
    (path / name).write_text("precious")
    with pytest.raises(tc.AlreadyExistsError, match=name):
        tc.save(path, {"x": torch.ones(1)})
    assert [(file.name, file.read_text()) for file in path.iterdir()] == [(name, "precious")]


def test_replacing_removes_the_old_files_and_no_others(path):
    tc.save(path, {"x": torch.ones(1)}, assets={"a/b.json": 1})
    (path / "notes.txt").write_text("mine")
    tc.save(path, {"x": torch.zeros(1)})
    assert {file.name for file in path.iterdir()} == {
        "manifest.pb",
        "notes.txt",
        data_files(path)[0].name,
    }


def test_a_torch_save_file_is_not_overwritten(path):
    torch.save({"x": torch.ones(1)}, path)
    with pytest.raises(tc.AlreadyExistsError):
        tc.save(path, {})
    assert torch.load(path)["x"] == 1


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_manifest_that_is_something_else_is_never_unpickled(path, tmp_path):
    tc.save(path, {"x": torch.ones(1)})
    for contents in (pickle.dumps(Trap(str(tmp_path / "sprung"))), os.urandom(500), b""):
        (path / "manifest.pb").write_bytes(contents)
        with pytest.raises(tc.FormatError, match=r"manifest\.pb"):
            tc.load(path)
    assert not (tmp_path / "sprung").exists()
    tc.save(path, {"x": 2})
    assert tc.load(path) == {"x": 2}


def test_damage_names_the_key_and_the_file(path):
    state = {"layer": {"weight": torch.ones(100)}}
    tc.save(path, state)
    file = flip_data_bit(path)
    for read in (tc.load, tc.verify):
        with pytest.raises(tc.CorruptionError, match=rf"'layer\.weight'.*{file.name}"):
            read(path)
    with pytest.raises(tc.CorruptionError, match="partly written"):
        tc.restore(path, state)


@pytest.mark.parametrize("damage", [lambda file: os.truncate(file, 300), os.unlink])
def test_a_short_or_missing_file_is_found_before_anything_changes(path, damage):
    tc.save(path, {"weight": torch.ones(100)})
    (file,) = data_files(path)
    damage(file)
    target = torch.zeros(100)
    with pytest.raises(tc.CorruptionError, match=rf"{file.name}.*'weight'") as caught:
        tc.restore(path, {"weight": target})
    assert "partly" not in str(caught.value)
    assert not target.any()


def test_all_mismatches_are_listed_and_nothing_changes(path):
    tc.save(path, {"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2), "d": 1, "n": 5})
    live = {
        "a": torch.zeros(2),
        "b": torch.zeros(3),
        "c": torch.zeros(2).half(),
        "d": torch.zeros(()),
        "n": 0,
    }
    with pytest.raises(tc.MismatchError) as caught:
        tc.restore(path, live)
    for line in (
        "b: saved float32[2], live float32[3]",
        "c: saved float32[2], live float16[2]",
        "d: saved the value 1, live a float32[] tensor",
    ):
        assert line in str(caught.value)
    assert not live["a"].any()
    assert live["n"] == 0


def test_a_full_or_read_only_disk_keeps_the_old_checkpoint(public_path):
    path = public_path
    old = {"x": torch.arange(10)}
    tc.save(path, old)
    before = sorted(path.iterdir())
    path.chmod(0o555)
    run_python(
        """
        import os, pytest, resource, torch, torchcairn as tc
        os.chdir(sys.argv[1])
        state = {"x": torch.ones(4_000_000)}
        as_root = os.geteuid() == 0
        if as_root:
            os.seteuid(65534)
        with pytest.raises(tc.StorageError, match="Permission denied"):
            tc.save(".", state)
        if as_root:
            os.seteuid(0)
        os.chmod(".", 0o755)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        with pytest.raises(tc.StorageError, match="Free some space"):
            tc.save(".", state)
        """,
        path,
    )
    assert sorted(path.iterdir()) == before
    assert_same(tc.load(path), old)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"memory_budget": 64}, "memory_budget is in bytes"),
        ({"threads": -1}, "threads"),
        ({"threads": "many"}, "threads"),
        ({"timeout": 0}, "timeout"),
        ({"metadata": {"x": object()}}, "metadata"),
        ({"store_as": {"y": torch.bfloat16}}, "'y'"),
        ({"store_as": {"x": torch.int8}}, "floating-point"),
        ({"inference": "y"}, "'y'"),
        ({"assets": {"../escape": b""}}, "relative"),
        ({"assets": {"a": object()}}, "JSON"),
        ({"assets": {"a": __file__}}, "Pass a Path"),
        ({"group": "world"}, "process group"),
    ],
)
def test_bad_options_are_named(tmp_path, path, options, complaint):
    with pytest.raises(tc.InvalidArgumentError, match=complaint):
        tc.save(path, {"x": torch.ones(2)}, **options)
    assert not list(tmp_path.iterdir())


def test_arguments_in_the_order_of_torch_save(path):
    with pytest.raises(tc.InvalidArgumentError, match="first argument"):
        tc.save({"x": 1}, path)
    with pytest.raises(TypeError, match="stirct"):
        tc.restore(path, {}, stirct=False)


def test_an_unknown_scheme_or_device(path):
    with pytest.raises(tc.InvalidArgumentError, match="tape://"):
        tc.save("tape://shelf/1", {})
    tc.save(path, {})
    with pytest.raises(tc.InvalidArgumentError, match="abacus"):
        tc.load(path, device="abacus")


def test_a_tilde_is_not_taken_for_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tc.InvalidArgumentError, match="only a shell expands"):
        tc.save("~/run", [1])


def test_a_class_or_a_data_loader_is_told_what_to_pass(path):
    for thing, advice in (tc.RNG, r"RNG\(\)"), (torch.utils.data.DataLoader([]), "Stateful"):
        with pytest.raises(tc.UnsupportedError, match=advice):
            tc.save(path, {"x": thing})


def test_errors_can_be_pickled():
    error = pickle.loads(pickle.dumps(tc.FormatError("text")))
    assert isinstance(error, tc.CorruptionError)


def test_a_tensor_is_not_taken_for_an_empty_state_dict(path):
    tc.save(path, {"w": torch.ones(2)})
    with pytest.raises(tc.InvalidArgumentError, match=r"'w' is a float32\[2\] tensor"):
        tc.load_inference(path, select="w")
