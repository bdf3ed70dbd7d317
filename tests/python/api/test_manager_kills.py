"""Runs that are killed, and managers across ranks."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import killed_job
import torchcairn as tc
from helpers import assert_same, flip_data_bit
from ranks import CONTEXT, run_ranks


def assert_same_runs(first, second):
    names = sorted(entry.name for entry in second.iterdir())
    assert sorted(entry.name for entry in first.iterdir()) == names
    for name in names:
        parts = ["model", "opt"]
        assert_same(tc.load(first / name, select=parts), tc.load(second / name, select=parts))


def run_job(*arguments):
    process = CONTEXT.Process(target=killed_job.job, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def test_a_run_killed_30_times_ends_as_one_never_killed(tmp_path):
    moments = random.Random(0)
    for _ in range(30):
        assert run_job(tmp_path / "killed", None, moments.uniform(0, 0.12)) == -signal.SIGKILL
    reached = tc.Manager(tmp_path / "killed", {}, read_only=True).latest_step()
    for name in ("killed", "whole"):
        assert run_job(tmp_path / name, reached + 10) == 0
    assert_same_runs(tmp_path / "killed", tmp_path / "whole")


def test_two_ranks_killed_under_torchrun(tmp_path):
    launch = [
        "--nproc-per-node=2",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            killed_job.__file__,
            tmp_path,
            "3",
        ],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "lives").read_text() == "4"
    assert_same_runs(tmp_path / "killed", tmp_path / "whole")


def save_with_delays(rank, path):
    delays = random.Random(rank)
    state = {"own": tc.PerRank(torch.zeros(2))}
    with tc.Manager(
        path, state, keep_last=2, assets=lambda folder: (folder / f"by{rank}").touch()
    ) as manager:
        for step in range(50):
            time.sleep(delays.uniform(0, 0.01))
            state["own"].value.fill_(step + rank)
            assert manager.save(step)
        with pytest.raises(tc.GroupError, match="same call"):
            manager.save(60 + rank)
    assert manager.steps() == [48, 49]
    dist.barrier()
    if rank == 0:
        flip_data_bit(path / "49")
    dist.barrier()
    assert (tc.Manager(path, state).restore(), state["own"].value[0]) == (48, 48 + rank)


def test_ranks_save_prune_and_fall_back_together(path):
    run_ranks(4, save_with_delays, path)
    assert list(tc.inspect(path / "48").assets) == ["by0"]


def save_on_signal_and_time(rank, folder):
    # Only rank 0's clock counts, and one rank's signal is enough.
    with tc.Manager(folder / "timed", {}, every_seconds=1e9 * rank) as manager:
        assert manager.save(1)
    with tc.Manager(folder / "signalled", {}, every_steps=100, save_on_sigterm=True) as manager:
        for step in range(1, 50):
            if (rank, step) == (1, 7):
                signal.raise_signal(signal.SIGTERM)
            manager.save(step)
            if manager.should_stop:
                return step, manager.steps()
    return None


def test_ranks_agree_on_when_to_save(tmp_path):
    assert run_ranks(2, save_on_signal_and_time, tmp_path) == [(7, [7])] * 2
