"""Copies and replacements are no more readable than their originals."""

import contextlib
import os
import shutil
import stat
import struct

import pytest
import torch
from safetensors.torch import save_file

import torchcairn as tc
from command import run
from helpers import data_files, run_with, small_model
from node_jobs import run_job, steps_on
from ranks import run_ranks

STATE = {"model": {"w": torch.ones(2)}}
EXPOSING = {"safetensors": {"model.safetensors": "model"}, "expose_assets": True}
OTHER_GROUP = 12345
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it gives files to other groups")


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def files_in(path, pattern="*"):
    return [path] if path.is_file() else [it for it in path.rglob(pattern) if it.is_file()]


def modes_in(path, pattern="*"):
    return set(map(mode_of, files_in(path, pattern)))


def file_with(mode, path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("{}")
    path.chmod(mode)
    return path


def test_each_asset_is_as_private_as_its_original(tmp_path, path):
    file_with(0o644, tmp_path / "folder/inner")
    (tmp_path / "folder").chmod(0o700)
    assets = {
        "key": file_with(0o600, tmp_path / "key"),
        "folder": tmp_path / "folder",
        "notes": file_with(0o644, tmp_path / "notes"),
        "made": lambda folder: [file_with(0o644, folder / "a"), file_with(0o600, folder / "b")],
    }
    for _ in range(2):
        tc.save(path, STATE, assets=assets, **EXPOSING)
        private = [it.name for it in files_in(path) if mode_of(it) != 0o644]
        assert sorted(private) == ["b", "b", "inner", "inner", "key", "key"]
        assert modes_in(path) == {0o600, 0o644}
    (path / "key").unlink()
    tc.expose(path)
    assert mode_of(path / "key") == 0o600


@pytest.mark.parametrize("pattern", ["*", "manifest.pb", "*-0.safetensors"])
@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_a_checkpoint_that_is_saved_over_stays_private(path, pattern, mode):
    tc.save(path, STATE)
    for file in files_in(path, pattern):
        file.chmod(mode)
    tc.save_async(path, STATE, assets={"a/b": b"c"}, **EXPOSING).wait()
    assert modes_in(path) == {mode}


@pytest.mark.parametrize("pattern", ["notes", "*-assets/notes"])
def test_so_does_one_asset_of_it(path, pattern):
    tc.save(path, STATE, assets={"notes": b"1"}, **EXPOSING)
    next(path.glob(pattern)).chmod(0o600)
    tc.save(path, STATE, assets={"notes": b"2"}, **EXPOSING)
    assert modes_in(path, "notes") == {0o600}
    assert mode_of(path / "manifest.pb") == 0o644


def test_so_do_the_files_that_a_save_takes_over(path):
    file_with(0o600, path / "optimizer.pt")
    tc.save(path, STATE, take_over="*.pt")
    assert modes_in(path) == {0o600}


def test_no_file_is_wider_while_it_is_written(path):
    tc.save(path, STATE)
    (path / "manifest.pb").chmod(0o600)
    old, seen = set(path.iterdir()), set()
    handle = tc.save_async(path, torch.ones(1 << 24))
    while not handle.done():
        with contextlib.suppress(FileNotFoundError):
            seen |= {mode_of(it) for it in set(path.iterdir()) - old}
    handle.wait()
    assert seen | modes_in(path) == {0o600}


def save_rows_over_private_ones(rank, path):
    state = {"rows": tc.Sharded(torch.ones(2), [4], [([2 * rank], [2])])}
    tc.save(path, state)
    if rank == 0:
        data_files(path)[0].chmod(0o600)
    tc.save(path, state)


def test_every_rank_writes_as_privately(path):
    run_ranks(2, save_rows_over_private_ones, path)
    assert (len(data_files(path)), modes_in(path)) == (2, {0o600})


@needs_root
def test_a_group_that_was_chosen_stays_the_only_one(tmp_path, path):
    os.chown(key := file_with(0o640, tmp_path / "key"), -1, OTHER_GROUP)
    tc.save(path, STATE, assets={"key": key})
    (copy,) = files_in(path, "key")
    assert (mode_of(copy), copy.stat().st_gid) == (0o640, OTHER_GROUP)


def test_an_access_list_does_not_open_a_copy_to_the_whole_group(tmp_path, path):
    key, anyone = file_with(0o600, tmp_path / "key"), 2**32 - 1
    # The owner, one other user, the group, the mask and the others.
    entries = [(1, 6, anyone), (2, 4, 777), (4, 0, anyone), (16, 4, anyone), (32, 0, anyone)]
    rights = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *it) for it in entries)
    try:
        os.setxattr(key, "system.posix_acl_access", rights)
    except OSError:
        pytest.skip("this file system has no access lists")
    tc.save(path, STATE, assets={"key": key})
    assert (mode_of(key), modes_in(path, "key")) == (0o640, {0o600})


@needs_root
@pytest.mark.parametrize("umask", [0o002, 0o007, 0o027])
def test_a_team_s_directory_is_shared_as_the_umask_says(tmp_path, umask):
    os.umask(umask)
    (notes := tmp_path / "notes").write_text("a")
    (team := tmp_path / "team").mkdir()
    os.chown(team, -1, OTHER_GROUP)
    team.chmod(0o2770)
    assets = {"notes": notes, "made": lambda folder: (folder / "a").write_text("b")}
    for _ in range(2):
        tc.save(team / "single", STATE, assets=assets, **EXPOSING)
    run_with(team / "run", [1], assets=assets, node_directory=tmp_path / "node")
    tc.export(team / "single", team / "exported")
    assert modes_in(team) == {0o666 & ~umask}
    assert {it.stat().st_gid for it in files_in(team)} == {OTHER_GROUP}


OUTPUTS = {
    "export": tc.export,
    "native": tc.convert,
    "tf": lambda source, out: tc.convert(source, out / "prefix", to="tf"),
    "torch": lambda source, out: tc.convert(source, out / "a.pt", to="torch"),
    "average": lambda source, out: tc.average([source, source.with_name("public")], out),
    "command": lambda source, out: run("export", source, out),
}


@pytest.mark.parametrize("write", OUTPUTS.values(), ids=OUTPUTS)
def test_what_is_made_of_a_private_checkpoint_is_private(tmp_path, path, write):
    for place in (path, tmp_path / "public"):
        tc.save(place, {"model": small_model()}, assets={"notes": b"a"})
    write(path, tmp_path / "usual")
    assert modes_in(tmp_path / "usual") == {0o644}
    for number, private in enumerate([path, path / "manifest.pb", data_files(path)[0]]):
        private.chmod((mode := mode_of(private)) & 0o700)
        write(path, tmp_path / str(number))
        assert modes_in(tmp_path / str(number)) == {0o600}, private
        private.chmod(mode)


def test_so_is_what_is_made_of_a_private_run(tmp_path, path):
    run_with(path, [1])
    path.chmod(0o700)
    tc.export(path, tmp_path / "latest")
    tc.export(path / "1", tmp_path / "first")
    assert modes_in(tmp_path / "latest") == modes_in(tmp_path / "first") == {0o600}


def test_so_is_what_is_made_of_other_formats(tmp_path, path):
    torch.save(STATE, tmp_path / "a.pt")
    save_file(STATE["model"], tmp_path / "a.safetensors")
    tc.convert(tmp_path / "a.pt", tmp_path / "a", to="tf")
    private = {"a.pt": "a.pt", "a.safetensors": "a.safetensors", "a": "a.data-*"}
    for source, pattern in private.items():
        next(tmp_path.glob(pattern)).chmod(0o600)
        tc.convert(tmp_path / source, path)
        assert modes_in(path) == {0o600}, source
        shutil.rmtree(path)


@pytest.mark.parametrize("write", [tc.export, tc.convert])
def test_a_private_side_file_stays_so_by_itself(tmp_path, path, write):
    assets = {name: file_with(0o600, tmp_path / name) for name in ("config.json", "key")}
    tc.save(path, STATE, assets=assets)
    write(path, out := tmp_path / "out")
    assert {it.name for it in files_in(out) if mode_of(it) == 0o600} == set(assets)


def test_a_run_s_folder_on_a_node_is_private(tmp_path, path):
    node = tmp_path / "shared/node"
    run_with(path, [1], node_directory=node)
    (folder,) = node.iterdir()
    assert (mode_of(node), mode_of(folder), modes_in(path)) == (0o755, 0o700, {0o644})

    folder.chmod(0o755)
    (path / "nodes.pb").chmod(0o600)
    with tc.Manager(path, {"x": torch.zeros(3)}, node_directory=node) as manager:
        assert mode_of(folder) == 0o700
        manager.restore()
        shutil.rmtree(node)
        manager.save(2)
    assert (mode_of(folder), mode_of(path / "nodes.pb")) == (0o700, 0o600)


@needs_root
def test_another_user_s_folder_on_a_node_is_refused(tmp_path, path):
    run_with(path, [1], node_directory=tmp_path / "node")
    os.chown(next((tmp_path / "node").iterdir()), 777, -1)
    with pytest.raises(tc.StorageError, match="belongs to another user"):
        run_with(path, [2], node_directory=tmp_path / "node")


def save_and_close(rank):
    rank.save(1)
    rank.manager.close()


def test_a_private_asset_stays_so_on_its_way_over_the_nodes(tmp_path):
    assets = {"key": file_with(0o600, tmp_path / "original"), "notes": b"a"}
    run_job(tmp_path, "ab", save_and_close, assets=assets)
    for step in (*steps_on(tmp_path / "a"), *steps_on(tmp_path / "b"), tmp_path / "run/1"):
        assert (modes_in(step, "key"), modes_in(step, "notes")) == ({0o600}, {0o644})


def test_the_copy_of_a_step_is_as_private_as_its_run(path, tmp_path):
    run_with(path, [1])
    path.chmod(0o700)
    tc.copy(path / "1", tmp_path / "copy")
    assert modes_in(tmp_path / "copy") == {0o600}
