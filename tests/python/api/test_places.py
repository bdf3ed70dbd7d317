"""Checkpoints that are reached through links, or that cannot be written to."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchcairn as tc
from helpers import assert_same, run_python

STATE = {"w": torch.arange(6.0), "epoch": 3}


@pytest.fixture
def cached(tmp_path):
    """As in a download cache: each file is a link to a blob of another name."""
    tc.save(tmp_path / "saved", STATE, assets={"in/folder": b"text"})
    (tmp_path / "blobs").mkdir()
    files = [file for file in (tmp_path / "saved").rglob("*") if file.is_file()]
    for number, file in enumerate(files):
        link = tmp_path / "snapshot" / file.relative_to(tmp_path / "saved")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    shutil.rmtree(tmp_path / "saved")
    (tmp_path / "latest").symlink_to("snapshot")
    return tmp_path / "latest"


def test_links_to_files_and_to_the_directory_are_followed(cached):
    tc.verify(cached)
    assert_same(tc.load(cached), STATE)
    assert tc.load_asset(cached, "in/folder") == b"text"


def test_a_dangling_link_is_damage(cached):
    for link in cached.glob("*.safetensors"):
        link.resolve().unlink()
    with pytest.raises(tc.CorruptionError, match="is missing"):
        tc.load(cached)


def test_a_save_over_links_leaves_their_targets_alone(cached, tmp_path):
    blobs = {blob: blob.read_bytes() for blob in (tmp_path / "blobs").iterdir()}
    tc.save(cached, {"epoch": 4})
    assert tc.load(cached) == {"epoch": 4}
    assert [entry.name for entry in cached.iterdir()] == ["manifest.pb"]
    assert {blob: blob.read_bytes() for blob in (tmp_path / "blobs").iterdir()} == blobs


def test_every_reader_works_where_nothing_can_be_written(public_path):
    path = public_path
    with tc.Manager(path, STATE, assets={"notes": b"text"}) as manager:
        manager.save(1)
        manager.save(2)
    for entry in [path, *path.rglob("*")]:
        entry.chmod(0o555 if entry.is_dir() else 0o444)
    run_python(
        """
        import os, pytest, torch, torchcairn as tc
        from command import run
        os.chdir(sys.argv[1])
        run("verify", ".")
        if os.geteuid() == 0:  # Root ignores permissions.
            os.seteuid(65534)
        with pytest.raises(tc.StorageError, match="Permission denied"):
            tc.save("1", {})

        tc.verify("1")
        assert tc.load("1")["epoch"] == tc.inspect("1").values["epoch"] == 3
        assert tc.load_asset("2", "notes") == b"text"
        for options in ({"read_only": True}, {"keep_last": 1}):
            state = {"w": torch.zeros(6), "epoch": 0}
            manager = tc.Manager(".", state, **options)
            assert (manager.restore(), manager.steps(), state["w"][5]) == (2, [1, 2], 5)
        """,
        path,
    )


@pytest.mark.parametrize(
    "url", ["az://box/run", "https://me:hunter2@host/run", "simplecache::s3://box/run"]
)
@pytest.mark.parametrize("as_path", [Path, lambda url: Path(url).resolve()])
def test_a_collapsed_url_of_any_scheme_is_no_local_folder(tmp_path, monkeypatch, url, as_path):
    monkeypatch.chdir(tmp_path)
    tc.save("source", {"w": torch.ones(1)})
    calls = [
        lambda path: tc.save(path, 1),
        lambda path: tc.save_async(path, 1).wait(),
        lambda path: tc.Manager(path, {}),
        lambda path: tc.Manager("run", {}, node_directory=path),
        lambda path: tc.Checkpoint().save(path),
        lambda path: tc.export("source", path),
        lambda path: tc.convert("source", path / "a.pt", to="torch"),
        tc.load,
    ]
    for call in calls:
        with pytest.raises(tc.InvalidArgumentError, match="Pass a URL as a string") as raised:
            call(as_path(url))
        assert "hunter2" not in str(raised.value)
    assert not list(tmp_path.glob("*:"))


def test_a_local_folder_may_be_named_like_a_scheme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tc.Manager("./az:/run", {"x": 1}) as manager:
        manager.save(1)
    assert tc.load(tmp_path / "az:/run") == tc.load(manager.path(1)) == {"x": 1}
    with pytest.raises(tc.InvalidArgumentError, match=r"write '\./az:/'"):
        tc.save("az:/other", 1)


def test_a_file_servers_lease_is_waited_out(path):
    tc.save(path, {"x": 1})
    code = """
import fcntl, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
fcntl.fcntl(os.open(sys.argv[1], os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print(flush=True)
signal.sigtimedwait([signal.SIGIO], 60)
"""
    command = [sys.executable, "-c", code, path / "manifest.pb"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline()
        assert tc.load(path) == {"x": 1}
