"""A run's directory beside other writers, other names and failing reads."""

import contextlib
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import torchcairn as tc
from command import report
from helpers import ROOT, resumed, run_with
from ranks import CONTEXT


def names_in(directory):
    return sorted(int(step.name) for step in directory.iterdir())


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
    assert (step, manager.steps()) == (32, [10, 15, 30, 32])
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


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("pattern", ["{:06}", "step_{}", "checkpoint-{}"])
def test_steps_under_other_names_are_named_with_a_way_to_resume(path, caplog, pattern, read_only):
    run_with(path, [90, 100])
    for step in (90, 100):
        (path / str(step)).rename(path / pattern.format(step))
    assert resumed(path, read_only=read_only)[1] is None
    (warning,) = caplog.messages
    assert f"'{pattern.format(100)}', '{pattern.format(90)}'" in warning
    assert f"from '{pattern.format(100)}', rename it to '100'" in warning


def test_so_are_checkpoints_of_other_formats_and_nothing_else(path, caplog):
    (path / "logs").mkdir(parents=True)
    (path / "logs" / "events.txt").touch()
    resumed(path)
    assert not caplog.text
    (path / "checkpoint-500").mkdir()
    save_file({"x": torch.ones(3)}, path / "checkpoint-500" / "model.safetensors")
    torch.save({}, path / "epoch_3.pt")
    resumed(path)
    assert "'checkpoint-500', 'epoch_3.pt'" in caplog.text
    assert f"restore('{path}/checkpoint-500', state)" in caplog.text


@pytest.mark.parametrize(("step", "options"), [(15, {"keep_last": 3}), (40, {"keep_last": 4})])
def test_a_step_from_a_fork_that_rolled_back_deletes_nothing_here(
    path, tmp_path, caplog, step, options
):
    run_with(path, [10, 20, 30], keep_last=3)
    fork = shutil.copytree(path, tmp_path / "fork")
    with resumed(fork, 10, keep_last=3)[0] as manager:
        manager.state["x"].fill_(step)
        manager.save(step)
    shutil.copytree(fork / str(step), path / str(step))
    manager, found = resumed(path, **options)
    manager.close()
    assert (found, names_in(path)) == (step, sorted([10, 20, 30, step]))
    assert ("up to step 30, does not count" in caplog.text) == (step < 30)


def test_restoring_prunes_nothing_by_a_metric_that_no_step_has(path):
    run_with(path, [1, 2, 3])
    resumed(path, keep_best=1, metric="misspelt")[0].close()
    assert names_in(path) == [1, 2, 3]


def test_opening_tells_an_earlier_step_that_is_arriving_from_one_that_was_being_pruned(
    path, tmp_path, caplog
):
    run_with(path, [1, 2, 3])
    shutil.copytree(path, tmp_path / "data", ignore=shutil.ignore_patterns("manifest.pb"))
    shutil.rmtree(path / "1")
    run_with(path, [4], keep_last=2)
    for step in "12":
        shutil.copytree(tmp_path / "data" / step, path / step)
    tc.Manager(path, {}).close()
    assert names_in(path) == [1, 3, 4]
    assert "let it finish first" in caplog.text


def test_a_run_one_level_down_or_behind_a_dead_link_is_no_silent_fresh_start(path, caplog):
    run_with(path / "checkpoints", [100])
    (path / "8").symlink_to("unmounted")
    assert resumed(path)[1] is None
    assert "'checkpoints/100'" in caplog.text
    assert "8' is a link that leads to no directory" in caplog.text


def test_the_advice_for_a_folder_with_a_torch_file_works(path, caplog):
    (path / "100").mkdir(parents=True)
    torch.save({"x": torch.ones(3)}, path / "100/model.pt")
    manager, _ = resumed(path)
    advised = caplog.text.partition("torchcairn.restore('")[2].partition("'")[0]
    assert tc.restore(advised, manager.state).restored == ["x"]
