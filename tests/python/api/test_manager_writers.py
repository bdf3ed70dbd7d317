"""A run's directory beside other writers and failing reads."""

import contextlib
import os
import shutil

import pytest
import torch

import torchcairn as tc
from command import report
from helpers import ROOT, flip_data_bit, resumed, run_with
from ranks import CONTEXT


def names_in(directory):
    return sorted(int(step.name) for step in directory.iterdir() if step.is_dir())


def put_by_save(path, _):
    tc.save(path / "300", {"x": torch.full((3,), 300.0)})


def put_by_copy(path, other):
    run_with(other, [*range(280, 301)])
    shutil.copytree(other / "300", path / "300")


@pytest.mark.parametrize("put", [put_by_save, put_by_copy])
def test_a_step_from_elsewhere_is_resumed_and_restoring_deletes_nothing(path, tmp_path, put):
    run_with(path, range(1, 11), keep_last=2)
    put(path, tmp_path / "other")
    manager, step = resumed(path, keep_last=1)
    assert (step, manager.steps()) == (300, [9, 10, 300])
    manager.save(301)
    assert manager.steps() == names_in(path) == [301]


def test_a_step_without_a_record_does_not_change_how_the_run_ranks(path):
    with tc.Manager(path, {"x": torch.zeros(3)}, metric="accuracy", mode="max") as manager:
        manager.save(1, {"accuracy": 0.9})
        manager.save(2, {"accuracy": 0.1})
    put_by_save(path, None)
    assert run_with(path, [301], keep_best=1, metric="accuracy").steps() == [1, 301]


def test_a_copy_of_a_superseded_step_counts_under_its_new_name(path):
    run_with(path, [10, 20])
    with resumed(path, 10)[0] as manager:
        manager.save(11)
    shutil.copytree(path / "20", path / "21")
    assert manager.steps() == [10, 11, 21]


def test_a_run_of_the_first_release_keeps_its_order(path):
    """It went back from 40 to 10, saved 15, and then went on from 30 after all."""
    shutil.copytree(ROOT / "tests" / "data" / "first_release" / "reinstated", path)
    manager, step = resumed(path, keep_last=1, keep_period=5)
    assert (step, manager.steps()) == (32, [10, 15, 30, 31, 32])
    manager.save(33)
    assert (manager.steps(), names_in(path)) == ([10, 15, 30, 33], [10, 15, 20, 30, 33, 40])


@pytest.mark.parametrize("background", [True, False])
def test_a_stale_writer_is_refused_until_it_restores(path, background):
    stale = tc.Manager(path, {"x": torch.zeros(3)}, keep_last=1, background=background)
    run_with(path, [100, 200])
    for step in (1, 200, 300):
        with pytest.raises(tc.ConflictError, match=r"another writer .* step 100 .*restore\(\)"):
            stale.save(step) and stale.wait()
    assert (names_in(path), stale.restore(), stale.state["x"][0]) == ([100, 200], 200, 200)
    stale.save(201)
    assert stale.steps() == [201]


def race(directory, writer, barrier, rounds):
    for number in range(rounds):
        state = {"writer": writer}
        manager = tc.Manager(f"{directory}/{number}", state, keep_last=1, background=False)
        barrier.wait()
        with contextlib.suppress(tc.ConflictError):
            step = 10 + writer * (number % 2)
            manager.save(step)
            barrier.wait()
            assert tc.load(manager.path(step)) == state, "an acknowledged step is lost"
            continue
        barrier.wait()


def test_racing_writers_lose_no_acknowledged_step(path):
    barrier = CONTEXT.Barrier(2, timeout=60)
    writers = [CONTEXT.Process(target=race, args=(path, i, barrier, 100)) for i in range(2)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0]


def link_to_nowhere(manifest):
    manifest.symlink_to("/nowhere/manifest.pb")


@pytest.mark.parametrize("replace", [link_to_nowhere, os.mkfifo])
def test_nothing_is_ranked_pruned_or_numbered_while_a_manifest_cannot_be_read(path, replace):
    run_with(path, [1, 2])
    writer, _ = resumed(path, background=False)
    manifest = path / "2" / "manifest.pb"
    manifest.rename(path.parent / "aside")
    replace(manifest)
    for call in (
        lambda: tc.Manager(path, {}, keep_last=1),
        lambda: tc.load_inference(path),
        lambda: writer.save(3),
        writer.restore,
        writer.best_step,
        writer.steps,
    ):
        with pytest.raises(tc.StorageError, match=r"step 2 cannot be read.*2/manifest\.pb"):
            call()
    listing = report("ls", path)
    assert (listing["latest"], [step["readable"] for step in listing["steps"]]) == (
        None,
        [True, False],
    )
    (path.parent / "aside").rename(manifest)
    assert (resumed(path)[1], writer.save(3), writer.steps()) == (2, True, [1, 2, 3])


@pytest.mark.parametrize("step", [15, 40])
def test_a_rollback_does_not_spread_from_a_fork(path, tmp_path, step):
    run_with(path, [10, 20, 30])
    fork = shutil.copytree(path, tmp_path / "fork")
    with resumed(fork, 10)[0] as manager:
        manager.state["x"].fill_(step)
        manager.save(step)
    shutil.copytree(fork / str(step), path / str(step))
    manager, found = resumed(path)
    assert (found, manager.steps()) == (max(step, 30), sorted([10, 20, 30, step]))


@pytest.mark.parametrize("name", ["15/manifest.pb", "run.pb", "run.copy.pb"])
def test_a_rollback_outlives_damage_to_any_one_file(path, name):
    run_with(path, [10, 20])
    with resumed(path, 10)[0] as manager:
        manager.state["x"].fill_(15)
        manager.save(15)
    os.truncate(path / name, 9)
    assert resumed(path)[1] == (10 if name.startswith("15") else 15)


def test_steps_that_a_resume_passes_over_are_not_pruned_at_once(path):
    run_with(path, [10, 20])
    flip_data_bit(path / "20")
    manager, _ = resumed(path, keep_last=1, background=False)
    left = [manager.save(step) and names_in(path) for step in (11, 12, 13)]
    assert left == [[11, 20], [12, 20], [13]]


def test_opening_restoring_and_closing_change_nothing_and_end_no_save(path):
    def files():
        return {it: it.read_bytes() for it in path.rglob("*") if it.is_file()}

    run_with(path, [1, 2, 3])
    (path / "4").mkdir()
    (path / "4" / f"{'0' * 20}.pending").touch()
    before = files()
    resumed(path, keep_last=1)[0].close()
    resumed(path, 1, keep_last=1)[0].close()
    assert files() == before


def test_a_save_spares_an_earlier_step_that_is_arriving(path, tmp_path):
    run_with(tmp_path / "other", [1])
    shutil.copytree(tmp_path / "other", path, ignore=shutil.ignore_patterns("manifest.pb"))
    run_with(path, [2, 3], keep_last=1)
    assert names_in(path) == [1, 3]
