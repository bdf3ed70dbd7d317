"""The options safetensors, expose_assets and take_over."""

import os
import shutil

import pytest
import safetensors.torch
import torch
from torch.distributed.fsdp import fully_shard

import torchcairn as tc
from helpers import assert_same, small_model
from ranks import run_ranks

WEIGHTS = {"model.safetensors": "model"}
EXPOSED = {"safetensors": WEIGHTS, "expose_assets": True}


def top(path):
    """The names that other programs look for."""
    files = (str(it.relative_to(path)) for it in path.rglob("*") if it.is_file())
    return sorted(it for it in files if it != "manifest.pb" and "-" not in it)


def weights_in(path):
    return dict(sorted(safetensors.torch.load_file(path / "model.safetensors").items()))


def sorted_weights(model):
    return dict(sorted(model.state_dict().items()))


@pytest.mark.parametrize("save", [tc.save, lambda *a, **k: tc.save_async(*a, **k).wait()])
def test_the_file_holds_the_weights_alone_whole_and_once(path, save):
    large = torch.randn(4200, 4000)  # Others of this size are stored in tiles.
    model = {"large": large, "tied": large, "empty": torch.ones(0, 3), "t": torch.rand(3, 5).T}
    model |= {"count": torch.tensor(3), "flags": torch.ones(3, dtype=torch.bool)}
    save(path, {"model": model, "moment": torch.ones(5)}, safetensors=WEIGHTS)

    expected = {name: it for name, it in sorted(model.items()) if name != "tied"}
    assert_same(weights_in(path), expected)
    sizes = {it.stat().st_ino: it.stat().st_size for it in path.iterdir()}
    assert sum(sizes.values()) < 1.01 * large.nbytes
    tc.verify(path, memory_budget=2**20)
    assert_same(tc.load(path, memory_budget=2**20)["model"], model)


def test_a_change_to_any_byte_of_the_file_is_found(path):
    tc.save(path, {"model": {"w": torch.arange(5.0)}}, safetensors=WEIGHTS)
    file = path / "model.safetensors"
    sound = file.read_bytes()
    for i in range(len(sound)):
        file.write_bytes(sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :])
        with pytest.raises(tc.CorruptionError):
            tc.verify(path)


@pytest.mark.parametrize(
    ("model", "files", "error", "text"),
    [
        ({"w": torch.ones(2, dtype=torch.complex128)}, WEIGHTS, tc.UnsupportedError, "model.w"),
        ({"w": torch.eye(2).to_sparse()}, WEIGHTS, tc.UnsupportedError, "model.w"),
        (tc.PerRank({"w": torch.ones(2)}), WEIGHTS, tc.UnsupportedError, "between ranks"),
        ({"w": torch.ones(2)}, {"a": "model", "b": "model.w"}, tc.UnsupportedError, "'a' already"),
        ({"w": torch.ones(2)}, {"a": "modle"}, tc.InvalidArgumentError, "modle"),
        ({"w": torch.ones(2)}, {"../a": "model"}, tc.InvalidArgumentError, r"\.\./a"),
        ({"w": torch.ones(2)}, {"": "model"}, tc.InvalidArgumentError, "relative path"),
        ({"w": torch.ones(2)}, {"manifest.pb": "model"}, tc.InvalidArgumentError, "manifest.pb"),
        ({"w": torch.ones(2)}, {"config.json": "model"}, tc.InvalidArgumentError, "config.json"),
    ],
)
def test_what_cannot_be_exposed_is_refused_and_the_old_files_stay(path, model, files, error, text):
    options = {"assets": {"config.json": b"{}"}, "expose_assets": True}
    tc.save(path, {"model": small_model()}, safetensors=WEIGHTS, **options)
    before = sorted(path.rglob("*"))
    with pytest.raises(error, match=text):
        tc.save(path, {"model": model}, safetensors=files, **options)
    assert sorted(path.rglob("*")) == before
    assert_same(weights_in(path), sorted_weights(small_model()))


def test_an_overwrite_leaves_nothing_of_the_old_top(path):
    tc.save(path, {"model": small_model(0)}, assets={"a": b"0", "sub/b": b"0"}, **EXPOSED)
    assert top(path) == ["a", "model.safetensors", "sub/b"]
    tc.save(path, {"model": small_model(1)}, assets={"a": b"1"}, **EXPOSED)
    assert (top(path), (path / "a").read_bytes()) == (["a", "model.safetensors"], b"1")
    assert_same(weights_in(path), sorted_weights(small_model(1)))
    tc.save(path, {"model": small_model(2)})
    assert top(path) == []


def test_an_edited_asset_damages_nothing_and_only_missing_files_come_back(path):
    tc.save(path, {"model": small_model()}, assets={"a": b"0", "sub/b": b"1"}, **EXPOSED)
    (path / "a").write_bytes(b"edited")
    shutil.rmtree(path / "sub")
    (path / "model.safetensors").unlink()
    tc.verify(path)
    tc.expose(path)
    assert [(path / it).read_bytes() for it in ("a", "sub/b")] == [b"edited", b"1"]
    assert_same(weights_in(path), sorted_weights(small_model()))


def test_a_manager_prunes_and_overwrites_exposed_steps_whole(path):
    state = {"model": small_model(), "frozen": torch.ones(9)}
    with tc.Manager(path, state, keep_last=1, reuse=True, assets={"a": b""}, **EXPOSED) as manager:
        for step in range(4):
            manager.save(step)
    assert (os.listdir(path), top(path / "3")) == (["3"], ["a", "model.safetensors"])  # noqa: PTH208
    tc.verify(path / "3")
    tc.Manager(path, state, overwrite=True)
    assert list(path.iterdir()) == []


def test_taking_over_removes_what_matches_and_only_after_a_commit(path):
    (path / "shards").mkdir(parents=True)
    for name in ("optimizer.pt", "shards/0", "notes", "model.safetensors"):
        (path / name).write_text("theirs")
    options = {"take_over": ["*.pt", "shards", "*.safetensors"], "safetensors": WEIGHTS}
    with pytest.raises(tc.AlreadyExistsError):
        tc.save(path, {"model": small_model()})
    with pytest.raises(tc.NotFoundError):
        tc.save(path, {"model": small_model()}, assets={"a": path / "absent"}, **options)
    assert [(path / it).read_text() for it in top(path)] == ["theirs"] * 4

    tc.save(path, {"model": small_model()}, **options)
    assert top(path) == ["model.safetensors", "notes"]
    assert_same(weights_in(path), sorted_weights(small_model()))
    tc.verify(path)


def test_what_is_written_after_the_call_outlasts_a_late_commit(path, tmp_path):
    tc.save(path, {"model": small_model(0)}, **EXPOSED)
    options = {"take_over": ["*.pt"], **EXPOSED}
    ballast = {"model": small_model(1), "ballast": torch.ones(2**24)}
    saving = tc.save_async(path, ballast, **options)
    for name in ("model.safetensors", "optimizer.pt"):
        (tmp_path / name).write_text("newer")
        (tmp_path / name).replace(path / name)
    saving.wait()
    assert [(path / it).read_text() for it in top(path)] == ["newer"] * 2
    assert_same(tc.load(path, select="model")["model"], small_model(1).state_dict())


def test_taking_over_refuses_a_manifest_of_somebody_else(path):
    path.mkdir()
    (path / "manifest.pb").write_text("theirs")
    with pytest.raises(tc.AlreadyExistsError):
        tc.save(path, {"x": 1}, take_over="*")
    assert (path / "manifest.pb").read_text() == "theirs"


def test_copies_and_exports_hold_the_same_weights(path, tmp_path):
    tc.save(path, {"model": small_model()}, assets={"notes.txt": b"0"}, **EXPOSED)
    tc.convert(path, tmp_path / "copy")
    tc.export(tmp_path / "copy", tmp_path / "export")
    assert_same(weights_in(tmp_path / "export"), sorted_weights(small_model()))
    with tc.open(path) as checkpoint:
        for name, weight in small_model().state_dict().items():
            assert_same(checkpoint[f"model.{name}"][...], weight)


def save_on_ranks(_rank, path):
    replica = {"w": torch.arange(9e6), "b": torch.ones(3)}  # Ranks would share the writing of w.
    tc.save_async(path, {"model": replica, "moment": torch.ones(10)}, safetensors=WEIGHTS).wait()
    assert_same(weights_in(path), dict(sorted(replica.items())))
    with pytest.raises(tc.UnsupportedError, match=r"model\.\w+.*does not hold it whole.*convert"):
        tc.save(path, {"model": fully_shard(torch.nn.Linear(4, 4))}, safetensors=WEIGHTS)


def test_replicas_make_one_file_and_shards_are_refused(path):
    run_ranks(2, save_on_ranks, path)
    tc.verify(path)


def test_an_export_is_not_named_like_a_torch_file(path, tmp_path):
    tc.save(path, small_model())
    with pytest.raises(tc.InvalidArgumentError, match="would be a directory of safetensors"):
        tc.export(path, tmp_path / "weights.pt")
    assert not (tmp_path / "weights.pt").exists()


def test_weights_that_a_library_has_saved_over_are_not_read_past(path, tmp_path):
    tc.save(path, {"model": (model := small_model())}, **EXPOSED)

    def save_as_a_library(metadata):
        (exposed := path / "model.safetensors").unlink()
        safetensors.torch.save_file(model.state_dict(), exposed, metadata)
        os.utime(exposed, (later := exposed.stat().st_mtime + 1, later))

    save_as_a_library({"the same": "weights"})
    assert_same(dict(sorted(tc.load_inference(path).items())), sorted_weights(model))
    torch.nn.init.ones_(model[3].bias)
    save_as_a_library(None)
    for read in (tc.load_inference, tc.verify, lambda it: tc.export(it, tmp_path / "export")):
        with pytest.raises(tc.ConflictError, match=r"two checkpoints: 'model\.safetensors'"):
            read(path)
