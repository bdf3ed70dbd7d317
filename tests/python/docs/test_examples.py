"""The Python examples, run as a user would."""

import os
import subprocess
import sys

from helpers import ROOT


def run_example(name, *arguments, ranks=None):
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    result = subprocess.run(
        [sys.executable, *(launcher if ranks else ()), ROOT / "examples" / name, *arguments],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_demo():
    assert "All 60 losses are equal" in run_example("demo.py")


def test_normalization():
    assert run_example("normalization.py").endswith("is 7.0\n")


def test_elastic(path, tmp_path):
    """`./dev test-cluster` takes a node away from it."""
    arguments = path, tmp_path / "node", "--samples=50", "--pause=0"
    assert "each of 50 samples came 1 to 1 times" in run_example("elastic.py", *arguments, ranks=2)


def test_resharding(path):
    assert "on dp=2,tp=2" in run_example("resharding.py", path, "--tp", "2", ranks=4)
    assert "steps 6 to 10" in run_example("resharding.py", path)
