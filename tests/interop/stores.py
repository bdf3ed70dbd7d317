"""What every store must pass. Each job is a process of its own, as each life of a run is."""

import os
import re
import signal
import subprocess

from helpers import ROOT, run_python

JOB = """
import os, signal, threading, torch, torchcairn as tc

path, keep, back_to, last, value, delay = sys.argv[1:]
state = {"w": torch.zeros(1 << 19)}
with tc.Manager(path, state, keep_last=int(keep), metric="loss", assets={"a/b": b"c"}) as manager:
    print(manager.restore(), int(state["w"][0]), manager.steps(), flush=True)
    start = manager.restore(int(back_to)) if back_to else manager.latest_step()
    for step in range((start or 0) + 1, int(last) + 1):
        state["w"].fill_(int(value) + step)
        manager.save(step)
        manager.save(step, metrics={"loss": 1 / step})
        manager.wait()
    if delay:
        state["w"].fill_(int(value) + step + 1)
        threading.Timer(float(delay), os.kill, [os.getpid(), signal.SIGKILL]).start()
        manager.save(step + 1)
        signal.pause()
"""


def check_conformance(driver, place, environment=os.environ):
    suite = ROOT / "build/tests/cpp/remote/file_system_conformance"
    environment = {**environment, f"TORCHCAIRN_TEST_{driver.upper()}": str(place)}
    command = [suite, f"--gtest_filter=*/{driver}"]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=environment, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"PASSED  ] (\d+) tests", result.stdout)[1]) >= 13


def check_killed_rolled_back_and_resumed(paths, environment=None):
    """The lives take turns among `paths`, which are views of one run."""
    turns = iter(paths * 20)

    def live(last, value=0, back_to="", delay="", keep=9):
        arguments = next(turns), keep, back_to, last, value, delay
        result = run_python(JOB, *arguments, env=environment, check=not delay)
        assert result.returncode == (-signal.SIGKILL if delay else 0), result.stderr
        step, found, steps = result.stdout.strip().split(" ", 2)
        return None if step == "None" else int(step), int(found), steps

    assert live(3) == (None, 0, "[]")
    last = 3
    for delay in (0.002, 0.02, 0.06):
        step, found, _ = live(last + 2, delay=delay)
        assert step == found
        assert step in {last, last + 1}
        last += 2
    live(0, keep=20)
    live(4, value=100, back_to=3, keep=20)  # It saves over step 4.
    assert live(5, value=100, keep=2)[:2] == (4, 104)
    assert live(0) == (5, 105, "[4, 5]")
