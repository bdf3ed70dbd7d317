"""Training with other people's optimizers, schedulers, weights and metrics resumes bit for bit."""

import json
import os
import subprocess
import sys

import pytest

from helpers import ROOT

# They keep objects of their own classes in their slots, or have no state dict.
NEED_REGISTER = "^(APOLLO|Conda|Fira|GaLore|GSAM|ScalableShampoo)(-|$)"


def sweep(family, folder, pattern="", *, teaches=False):
    """The verdict on each job."""
    folders = [ROOT / "tests/interop", ROOT / "tests/python/support", os.environ["PYTHONPATH"]]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "SWEEP_TEACHES": "1" * teaches}
    folder.mkdir()
    for role in ("first", "second"):
        command = [sys.executable, "-m", "sweep", role, family, folder, pattern]
        subprocess.run(command, env=os.environ | variables, check=True)
    first, second = (json.loads((folder / f"{it}.json").read_text()) for it in ("first", "second"))
    return {name: verdict(first[name], second[name]) for name in first}


def verdict(uninterrupted, resumed):
    for outcome in (uninterrupted, resumed):
        if isinstance(outcome, str):
            return outcome
    if "diverged" in uninterrupted or len(set(uninterrupted)) == 1:
        return "proves nothing"
    return "exact" if all(it == uninterrupted for it in resumed.values()) else "differs"


def inexact(verdicts):
    return {name: it for name, it in verdicts.items() if it != "exact"}


@pytest.mark.parametrize(
    ("family", "count"),
    [("schedule_free", 19), ("schedulers", 25), ("quantized", 25), ("metrics", 30)],
)
def test_all_of_a_library_resumes(family, count, tmp_path):
    verdicts = sweep(family, tmp_path / "sweep")
    assert (len(verdicts), inexact(verdicts)) == (count, {})


def test_pytorch_optimizer_resumes_or_says_how_it_can(tmp_path):
    verdicts = sweep("collection", tmp_path / "sweep")
    taught = sweep("collection", tmp_path / "taught", NEED_REGISTER, teaches=True)
    assert len(verdicts) > 500
    assert inexact(taught) == {}
    assert inexact(verdicts).keys() == taught.keys()
    for name in taught:
        assert verdicts[name].startswith("refused: cannot checkpoint '"), name
        assert "torchcairn.register(" in verdicts[name]


def test_the_sweep_notices_lost_state(tmp_path):
    assert sweep("control", tmp_path / "sweep") == {"whole": "exact", "no-optimizer": "differs"}
