"""examples/elastic.py under four torchrun agents, one of which is lost with its directory."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import torchcairn as tc
from helpers import ROOT
from ranks import new_store


def start_agent(folder, node, port):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=3:4", "--max-restarts=5"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=elastic"]
    command += ["--local-addr=127.0.0.1", "--rdzv-conf=is_host=false,last_call_timeout=20"]
    command += [ROOT / "examples" / "elastic.py", folder / "run", folder / f"node{node}"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with (folder / f"log{node}").open("w") as log:
        return subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)


def kill_node(agent):
    tasks = Path(f"/proc/{agent.pid}/task").glob("*/children")
    workers = [int(pid) for task in tasks for pid in task.read_text().split()]
    for pid in [agent.pid, *workers]:
        os.kill(pid, signal.SIGKILL)
    agent.wait()


def newest_on(node):
    try:
        steps = [int(it.parent.name.split(".")[0]) for it in node.glob("*/*/manifest.pb")]
    except FileNotFoundError:  # A step went while it was listed.
        return 0
    return max(steps, default=0)


# The delay aims at the example's pause, after which the others wait for the lost rank in a save.
@pytest.mark.parametrize(("loses_rank_0", "delay"), [(False, 0), (True, 0), (False, 0.05)])
def test_three_nodes_go_on_from_the_newest_step_and_see_each_sample_once(
    tmp_path, loses_rank_0, delay
):
    def logs():
        return [(tmp_path / f"log{node}").read_text() for node in range(4)]

    store = new_store()
    agents = [start_agent(tmp_path, node, store.port) for node in range(4)]
    try:
        deadline = time.monotonic() + 300
        while min(newest_on(tmp_path / f"node{node}") for node in range(4)) < 37:
            assert time.monotonic() < deadline, logs()
            time.sleep(0.01)
        lost = next(i for i, log in enumerate(logs()) if ("4 ranks start" in log) == loses_rank_0)
        time.sleep(delay)
        kill_node(agents[lost])
        shutil.rmtree(tmp_path / f"node{lost}")
        time.sleep(1)  # The others finish what they can without it.
        reached = max(newest_on(tmp_path / f"node{node}") for node in range(4))
        assert [it.parent.name for it in (tmp_path / "run").glob("*/manifest.pb")] == ["1"]
        assert [it.wait(300) for it in agents if it is not agents[lost]] == [0, 0, 0], logs()
    finally:
        for agent in agents:
            if agent.poll() is None:
                kill_node(agent)

    printed = "".join(logs())
    assert reached >= 37
    assert re.findall(r"3 ranks start after step (\d+)", printed) == [str(reached)]
    assert "each of 2000 samples came 1 to 1 times" in printed
    assert tc.load(tmp_path / "run", select="seen")["seen"].eq(1).all()
