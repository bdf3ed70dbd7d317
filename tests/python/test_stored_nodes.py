"""What a job with node directories stored. Every later version must pass this as it stands.

`python test_stored_nodes.py DIRECTORY`, with support/ on its path, made the files.
"""

import shutil
import sys
from pathlib import Path

import torchcairn as tc
from helpers import ROOT
from node_jobs import run_job, steps_on

STORED = ROOT / "tests" / "data" / "nodes"


def save_and_roll_back(rank):
    """Leaves 100 and 200 in the main directory, and 150, which continues 100, on the nodes."""
    rank.save(100, 200)
    rank.restore(100)
    rank.save(150)
    rank.manager.wait()


def open_only(_rank):
    """A node's folder is named after the main directory's path, which differs in every test."""


def resume_and_persist(rank):
    with rank.manager:
        rank.manager.save(step := rank.restore())
        return step


def test_a_rolled_back_run_resumes_from_the_nodes_that_are_left(tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "run")
    run_job(tmp_path, "ac", open_only)
    for node in "ac":
        shutil.copytree(STORED / node, *(tmp_path / node).glob("run-*"), dirs_exist_ok=True)

    assert run_job(tmp_path, "ca", resume_and_persist) == [150, 150]
    assert tc.Manager(tmp_path / "run", {}, read_only=True).steps() == [100, 150]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    run_job(folder, "abc", save_and_roll_back)
    for node in "abc":
        (step,) = steps_on(folder / node)
        step.rename(folder / node / step.name)
        step.parent.rmdir()
