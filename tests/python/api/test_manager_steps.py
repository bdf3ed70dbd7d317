"""Step directories: opening, retention, inference weights and assets, as openpi uses them."""

import logging
import os
import shutil

import pytest
import torch

import torchcairn as tc
from helpers import (
    assert_same,
    data_files,
    flip_data_bit,
    resumed,
    run_python,
    run_with,
    small_model,
)


def test_a_new_directory_is_created_and_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager, step = resumed("a/b")
    assert (step, manager.status, manager.steps(), manager.latest_step()) == (None, None, [], None)
    monkeypatch.chdir("/")
    assert manager.save(5)
    manager.close()
    assert manager.path(5) == str(tmp_path / "a/b/5")
    with pytest.raises(tc.InvalidArgumentError, match="closed"):
        manager.save(6)


def test_resume_refuse_or_overwrite(path):
    run_with(path, [0], resume=False)
    assert resumed(path, resume=True)[1] == 0, "a lone step 0 is resumed"
    with pytest.raises(tc.AlreadyExistsError, match=r"resume=True.*overwrite=True"):
        tc.Manager(path, {}, resume=False)
    with pytest.raises(tc.InvalidArgumentError, match="exclude"):
        tc.Manager(path, {}, resume=True, overwrite=True)

    mine = [
        path / "notes.txt",
        path / "0" / "plot.png",
        path / "7" / "manifest.pb",
        path / "007" / "x",
    ]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    tc.Manager(path, {}, overwrite=True)
    assert sorted(file for file in path.rglob("*") if file.is_file()) == sorted(mine)


def test_a_checkpoint_is_no_run(path):
    run_with(path, [3])
    with pytest.raises(tc.AlreadyExistsError, match="single checkpoint"):
        tc.Manager(path / "3", {})


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": -1},
        {"keep_period": 0},
        {"keep_best": 1},
        {"mode": "best"},
        {"every_steps": 0.5},
    ],
)
def test_bad_options_are_named(path, options):
    with pytest.raises(tc.InvalidArgumentError, match=next(iter(options))):
        tc.Manager(path, {}, **options)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 2, 4, 6, 10]),
        ({"keep_last": 1, "keep_period": 4}, [0, 4, 10]),
        ({"keep_last": 2}, [6, 10]),
        ({"keep_last": 0}, [10]),
    ],
)
def test_retention(path, options, kept, background):
    assert run_with(path, [0, 2, 4, 6, 10], background=background, **options).steps() == kept
    assert sorted(int(step.name) for step in path.iterdir()) == kept


def test_order_comes_from_neither_names_nor_times(path):
    run_with(path, [400, 600, 800])
    for file in path.rglob("*"):
        os.utime(file, (0, 0))
    assert run_with(path, [1000], keep_last=3).steps() == [600, 800, 1000]


def test_the_latest_step_again_is_skipped_and_a_lower_one_refused(path):
    manager = tc.Manager(path, {})
    assert [manager.save(500), manager.save(500), manager.save(500, force=True)] == [
        True,
        False,
        False,
    ]
    for opened in (manager, tc.Manager(path, {}, keep_last=1)):
        with pytest.raises(tc.InvalidArgumentError, match=r"step 100.*step 500.*overwrite=True"):
            opened.save(100)
    with pytest.raises(tc.InvalidArgumentError, match=r"at step 500 already. Call restore\(\)"):
        tc.Manager(path, {}).save(500)
    assert manager.steps() == [500]


def test_every_steps(path):
    manager = tc.Manager(path, {}, every_steps=10)
    assert [step for step in [1, 9, 10, 11, 29, 30, 31] if manager.save(step)] == [10, 29, 30]
    assert manager.save(32, force=True)


def test_restore_waits_for_the_save_in_flight(path):
    manager = tc.Manager(path, {"x": torch.ones(5_000_000)})
    manager.save(1)
    assert manager.restore() == 1
    with pytest.raises(tc.NotFoundError, match=r"no step 2\. It has 1"):
        manager.restore(2)


def test_a_rollback_supersedes_the_higher_steps_for_good(path):
    options = {"keep_last": 1, "keep_period": 10}
    run_with(path, [10, 20, 30], **options)
    manager, _ = resumed(path, 10, **options)
    assert manager.latest_step() == 30
    for step in (15, 17):
        manager.state["x"].fill_(step)
        manager.save(step)
    manager.close()
    assert tc.inspect(manager.path(17)).resumed_from == 10
    manager, step = resumed(path, **options)
    assert (step, manager.steps()) == (17, [10, 17])
    assert run_with(path, [20, 35], **options).steps() == [10, 20, 35]


@pytest.mark.parametrize(
    "damage",
    [
        flip_data_bit,
        lambda step: os.truncate(data_files(step)[0], 20),
        lambda step: os.truncate(step / "manifest.pb", 50),
    ],
)
def test_resume_falls_back_from_damage_and_says_so(path, caplog, damage):
    run_with(path, [1, 2])
    damage(path / "2")
    manager, step = resumed(path)
    assert step == 1
    assert "falling back from step 2 to step 1" in caplog.text
    with pytest.raises(tc.CorruptionError):
        resumed(path, 2)
    assert manager.save(2)
    manager.close()
    tc.verify(path / "2")

    for number in "12":
        damage(path / number)
    with pytest.raises(tc.CorruptionError, match=r"no checkpoint .* is sound"):
        resumed(path)


def test_a_mismatch_is_no_reason_to_fall_back(path):
    run_with(path, [1])
    with tc.Manager(path, {"y": 1}) as manager:
        manager.save(2)
    with pytest.raises(tc.MismatchError):
        resumed(path)


def test_a_step_that_cannot_be_read_is_never_pruned(path):
    run_with(path, [1])
    os.truncate(path / "1" / "manifest.pb", 50)
    run_with(path, [2, 3], keep_last=1)
    assert sorted(step.name for step in path.iterdir()) == ["1", "3"]
    assert data_files(path / "1")


def test_leftovers_of_a_crash_are_removed_by_the_first_save(path):
    run_with(path, [10, 20])
    shutil.copytree(path / "20", path / "30")
    (path / "30" / "manifest.pb").rename(
        path / "30" / f"{data_files(path / '30')[0].name[:20]}.pending"
    )
    shutil.copytree(path / "20", path / "5", ignore=shutil.ignore_patterns("manifest.pb"))
    shutil.copy(data_files(path / "20")[0], path / "10")
    assert tc.Manager(path, {}, read_only=True).steps() == [10, 20]
    assert (path / "30").exists()

    manager, step = resumed(path)
    assert (step, (path / "30").exists()) == (20, True)
    assert (manager.save(25), manager.steps()) == (True, [10, 20, 25])
    assert len(data_files(path / "10")) == 1
    assert sorted(int(step.name) for step in path.iterdir()) == [5, 10, 20, 25], "5 may be a copy"


def test_a_later_step_that_may_still_be_arriving_stays_until_it_is_saved(path, caplog):
    run_with(path, [10, 20])
    (path / "20" / "manifest.pb").unlink()
    (arriving,) = data_files(path / "20")
    manager, step = resumed(path)
    assert (step, arriving.exists()) == (10, True)
    assert "20' has data but no manifest" in caplog.text
    manager.save(20)
    assert (manager.steps(), arriving.exists()) == ([10, 20], False)


def test_questions_wait_for_the_save_in_flight(path):
    manager = tc.Manager(path, {"x": torch.ones(5_000_000)}, metric="loss")
    with pytest.raises(tc.NotFoundError, match="no such step"):
        manager.path(manager.best_step())
    for step, ask in enumerate([manager.latest_step, manager.best_step], 1):
        manager.save(step, {"loss": -step})
        assert ask() == step
    manager.save(3)
    tc.verify(manager.path(3))


def test_a_rollback_warns_unless_nothing_can_be_saved(path, caplog):
    run_with(path, [10, 20])
    resumed(path, 10, read_only=True)
    resumed(path, 20)
    assert not caplog.text
    resumed(path, 10)
    assert "the next save supersedes all up to step 20" in caplog.text


def test_a_read_only_manager_watches_a_live_run(path):
    watcher = tc.Manager(path, {"x": torch.zeros(3)}, read_only=True, keep_last=1)
    with pytest.raises(tc.NotFoundError, match="the path does not exist"):
        watcher.restore()
    path.mkdir()
    assert watcher.restore() is None
    run_with(path, [1, 2])
    assert (watcher.restore(), watcher.steps()) == (2, [1, 2])
    with pytest.raises(tc.InvalidArgumentError, match="read_only"):
        watcher.save(3)


def test_a_full_disk_is_raised_by_the_next_call_and_loses_nothing(path):
    run_python(
        """
        import pytest, resource, torch, torchcairn as tc
        manager = tc.Manager(sys.argv[1], {"x": torch.ones(2**20)}, keep_last=1)
        manager.save(10)
        manager.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        saves = [lambda: manager.save(20), lambda: manager.save(30)]
        for notice in (manager.wait, *saves, manager.close):
            assert manager.save(20)
            with pytest.raises(tc.StorageError, match="/20/"):
                notice()
        """,
        path,
    )
    assert [step.name for step in path.iterdir()] == ["10"]
    tc.verify(path / "10")


@pytest.mark.parametrize(
    ("extra", "options", "key"),
    [({}, {}, "model"), ({"ema": 1}, {}, "ema"), ({"a": 1}, {"inference": "a"}, "a")],
)
def test_inference_weights_load_alone(path, extra, options, key):
    state = {"model": small_model(0), "moments": torch.ones(3, dtype=torch.float64)}
    state.update({name: small_model(seed) for name, seed in extra.items()})
    state = {"moments": state.pop("moments"), **state}
    with tc.Manager(path, state, **options) as manager:
        manager.save(1)
    flip_data_bit(path / "1")
    assert tc.inspect(path / "1").inference == key
    assert_same(tc.load_inference(path), state[key].state_dict())


def test_assets(path, tmp_path):
    vocabulary = tmp_path / "vocabulary.txt"
    vocabulary.write_text("a b")
    assets = {
        "robot/norm_stats.json": {"mean": torch.tensor([0.5]), "q01": None},
        "vocabulary.txt": vocabulary,
        "tokenizer": lambda directory: (directory / "merges").write_bytes(b"\1"),
    }
    with tc.Manager(path, {}, assets=assets, keep_last=1) as manager:
        manager.save(1)
        manager.save(2, assets=lambda directory: (directory / "empty").touch())
        vocabulary.write_text("changed after the save")
    step = manager.path(2)
    assert tc.load_asset(step, "robot/norm_stats.json") == {"mean": [0.5], "q01": None}
    assert [
        tc.load_asset(step, name) for name in ("vocabulary.txt", "tokenizer/merges", "empty")
    ] == [b"a b", b"\1", b""]
    assert not (path / "1").exists()
    with pytest.raises(tc.NotFoundError, match=r"'other'.*'vocabulary\.txt'"):
        tc.load_asset(step, "other")

    next(path.rglob("merges")).write_bytes(b"\2")
    for read in (tc.verify, lambda step: tc.load_asset(step, "tokenizer/merges")):
        with pytest.raises(tc.CorruptionError, match="merges"):
            read(step)


def test_one_line_is_logged_for_each_event(path, caplog):
    with caplog.at_level(logging.INFO, "torchcairn"):
        run_with(path, [1, 2], keep_last=1)
        resumed(path)
    events = [line.split(": 12 B in ")[0] for line in caplog.messages]
    assert events == [
        f"saved {path}/1",
        f"saved {path}/2",
        f"pruned {path}/1",
        f"resumed from {path}/2",
    ]


def new_bytes(step):
    return sum(file.stat().st_size for file in data_files(step) if file.stat().st_nlink == 1)


@pytest.mark.parametrize("hinted", [True, False])
def test_reuse_writes_only_what_changed(path, hinted):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(20)))
    model[:19].requires_grad_(not hinted)
    for step in range(3):
        model[19].weight.data += 1
        with tc.Manager(path, model, reuse=True) as manager:
            manager.save(step)
        if step > (not hinted):
            assert new_bytes(path / str(step)) < 0.06 * tc.inspect(path / "0").tensor_bytes
    model[0].bias.data[0] += 1
    with tc.Manager(path, model, reuse=True, keep_last=1) as manager:
        manager.save(3)
    assert manager.steps() == [3]
    assert_same(tc.load(path / "3"), model.state_dict())


def test_reuse_does_not_spread_damage(path, caplog):
    run = tc.Manager(path, {"x": torch.ones(9)}, reuse=True, background=False)
    run.save(1)
    flip_data_bit(path / "1")
    run.save(2)
    tc.verify(path / "2")
    assert "writing unchanged data again" in caplog.text


def test_a_linked_step_is_pruned_without_touching_its_target(tmp_path, path):
    run_with(tmp_path / "other", [1])
    path.mkdir()
    (path / "1").symlink_to(tmp_path / "other" / "1")
    assert resumed(path)[1] == 1
    assert run_with(path, [2], keep_last=1).steps() == [2]
    tc.verify(tmp_path / "other" / "1")


def test_a_saves_callback_adds_to_the_assets_of_the_managers(path):
    with tc.Manager(path, {}, assets=lambda it: (it / "own").write_text("1")) as manager:
        manager.save(1, assets=lambda it: (it / "further").write_text("2"))
    assert sorted(tc.inspect(manager.path(1)).assets) == ["further", "own"]
