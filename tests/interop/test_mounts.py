"""Two hosts' views of one directory, through real FUSE mounts that cache."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from stores import check_conformance, check_killed_rolled_back_and_resumed

import torchcairn as tc
from helpers import resumed, run_with

SERVER = Path("/usr/lib/openssh/sftp-server")
pytestmark = pytest.mark.skipif(
    not (shutil.which("sshfs") and SERVER.exists() and os.access("/dev/fuse", os.W_OK)),
    reason="needs sshfs, openssh-sftp-server and /dev/fuse",
)


@pytest.fixture
def hosts(tmp_path):
    """The run as each of two hosts sees it. The server is on a pipe, and opens no socket."""
    (tmp_path / "disk").mkdir()
    (ssh := tmp_path / "ssh").write_text(f"#!/bin/sh\nexec {SERVER}\n")
    ssh.chmod(0o755)
    options = f"ssh_command={ssh},negative_timeout=2,dcache_dir_timeout=60,dcache_stat_timeout=9"
    mounts = {}
    try:
        for point in (tmp_path / "a", tmp_path / "b"):
            point.mkdir()
            mounts[point] = subprocess.Popen(
                ["sshfs", "-f", "-o", options, f"localhost:{tmp_path / 'disk'}", point]
            )
            while not point.is_mount():
                assert mounts[point].poll() is None
                time.sleep(0.05)
        yield [point / "run" for point in mounts]
    finally:
        for point, process in mounts.items():
            subprocess.run(["fusermount3", "-uz", point], check=False)
            process.terminate()
            process.wait()


def test_the_mount_conforms(hosts):
    check_conformance("mount", hosts[0].parent)


def test_a_run_is_killed_rolled_back_and_resumed_on_each_host_in_turn(hosts):
    check_killed_rolled_back_and_resumed(hosts)


def test_a_restart_sees_past_a_listing_from_before_the_last_save(hosts):
    a, b = hosts
    run_with(a, [1])
    assert [it.name for it in b.iterdir()] == ["1"]
    manager, _ = resumed(a, keep_last=1, background=False)
    manager.state["x"].fill_(2)
    manager.save(2)
    assert resumed(b, keep_last=1)[1] == 2


def look_just_before_the_commit(a, b):
    (manifest := a / "2" / "manifest.pb").rename(
        marker := a / "2" / f"{next((a / '2').glob('*.safetensors')).name[:20]}.pending"
    )
    assert marker.name in [it.name for it in (b / "2").iterdir()]
    assert not (b / "2" / "manifest.pb").exists()
    marker.rename(manifest)


def test_a_step_that_was_seen_unfinished_is_resumed_and_kept(hosts):
    a, b = hosts
    run_with(a, [1, 2])
    look_just_before_the_commit(a, b)
    manager, step = resumed(b, background=False)
    assert (step, manager.save(3)) == (2, True)
    tc.verify(a / "2")


def test_a_path_that_another_host_has_removed_is_saved_again(hosts):
    a, b = hosts
    tc.save(a / "x", [1])
    assert tc.load(a / "x") == [1]
    (a / "x").stat()
    shutil.rmtree(b / "x")
    tc.save(a / "x", [2])
    assert tc.load(a.parents[1] / "disk/run/x") == [2]


def test_a_reader_that_holds_a_pruned_step_does_not_block_its_number(hosts):
    with tc.Manager(
        hosts[0], {"x": torch.ones(9)}, keep_last=1, keep_period=10, background=False
    ) as manager:
        manager.save(10)
        manager.save(11)
        with tc.open(manager.path(11)) as reader:
            assert reader["x"][:3].sum() == 3
            manager.save(12)
            manager.restore(10)
            assert manager.save(11)
    assert manager.steps() == [10, 11]
