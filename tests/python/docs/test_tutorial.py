"""Follows the tutorial as a reader would: applies each part's changes, and interrupts the runs."""

import contextlib
import io
import itertools
import os
import re
import signal
import socket
import subprocess
import time

import pytest
import torch.distributed as dist
from safetensors.torch import load_file

import torchcairn as tc
from helpers import ROOT, assert_same
from pages import blocks_in, run_shell, text_of
from ranks import run_ranks

PARTS = text_of("docs/guides/tutorial.md").split("\n## ")


def script_after(part):
    (script,) = blocks_in(PARTS[1], "python")
    for change in blocks_in("\n".join(PARTS[: part + 1]), "diff"):
        old, new = (
            "".join(f"{line[1:]}\n" for line in change.splitlines() if line[:1] != other)
            for other in "+-"
        )
        assert script.count(old) == 1, change
        script = script.replace(old, new)
    return script


def run_script(rank, script, folder, interruption):
    """The script's pause does not wait. On rank 0, one of its calls sends a signal instead."""
    os.chdir(folder)
    if "init_process_group" in script:
        dist.init_process_group = lambda _backend: None
    else:
        dist.destroy_process_group()
    steps = itertools.count(1)

    def pause(_seconds):
        if rank == 0 and interruption and next(steps) == interruption[1]:
            os.kill(os.getpid(), interruption[0])

    time.sleep = pause
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(script, {})
        except SystemExit as stop:
            print(stop)
    return printed.getvalue().splitlines()


def train(part, folder, interruption=(), ranks=1):
    """What each rank printed. `interruption` is a signal, and the step that gets it."""
    dying = [0] if signal.SIGKILL in interruption[:1] else []
    return run_ranks(ranks, run_script, script_after(part), folder, interruption, dying=dying)


def run_commands(part, folder):
    return run_shell(*blocks_in(PARTS[part], "sh"), folder)


def test_a_killed_run_prints_the_losses_of_the_first_part(tmp_path):
    (unbroken,) = train(1, tmp_path)
    assert "optimizer" in run_commands(1, tmp_path)

    train(2, tmp_path, (signal.SIGKILL, 16 * 5 + 3))
    (resumed,) = train(2, tmp_path)
    assert resumed in (unbroken[4:], unbroken[5:])  # The last save may not have committed.
    assert re.search(r"\n *9 .*latest", run_commands(2, tmp_path))


def test_a_preempted_run_ends_with_the_same_weights(tmp_path):
    (unbroken,) = train(3, tmp_path)
    (tmp_path / "run").rename(tmp_path / "unbroken")

    (stopped,) = train(3, tmp_path, (signal.SIGTERM, 16 * 2 + 5))
    assert stopped == [*unbroken[:2], "stopped after batch 4 of epoch 2"]
    assert train(3, tmp_path) == [unbroken[2:]]
    assert tc.diff(tmp_path / "run", tmp_path / "unbroken", select=["model", "optimizer"]).equal


def test_two_ranks_stop_together_and_three_go_on(tmp_path):
    stopped = train(4, tmp_path, (signal.SIGTERM, 8 * 8 + 3), ranks=2)
    assert [lines[-1] for lines in stopped] == ["stopped after batch 2 of epoch 8"] * 2
    for lines in train(4, tmp_path, ranks=3):
        assert [line.partition(":")[0] for line in lines] == ["epoch 8", "epoch 9"]

    run_commands(6, tmp_path)
    best = tc.load_inference(tmp_path / "run", step="best")
    assert_same(load_file(tmp_path / "best.safetensors"), dict(best))


def test_the_example_is_the_finished_script():
    _docstring, code = (ROOT / "examples" / "train.py").read_text().split("\n\n", 1)
    assert code == script_after(5)


@pytest.fixture
def slurm(tmp_path):
    """The environment of a job with two nodes. Its srun passes SIGTERM on to both."""
    commands = {
        "scontrol": "echo 127.0.0.1",
        "srun": 'echo $$ >srun.pid; "$@" & a=$!; "$@" & trap "kill $a $!; wait" TERM; wait',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    return os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PORT": str(port),
        "SLURM_NNODES": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }


def test_two_nodes_are_preempted(tmp_path, slurm):
    report = "import atexit; atexit.register(lambda: print(f'saved: {manager.should_stop}'))\n"
    (tmp_path / "train.py").write_text(report + script_after(5))
    command = ["bash", "-c", *blocks_in(PARTS[5], "bash")]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=slurm, **output) as job:
        while not (tmp_path / "run/0/manifest.pb").exists():
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.02)
        os.kill(int((tmp_path / "srun.pid").read_text()), signal.SIGTERM)
        printed = job.stdout.read()
    assert printed.count("saved: True") == 2, printed
    assert "epoch 9: " not in printed
    tc.verify(tmp_path / "run")
