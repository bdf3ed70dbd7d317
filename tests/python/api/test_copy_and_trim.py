"""Moving and slimming whole runs."""

import shutil

import pytest
import torch
import torch.distributed as dist

import torchcairn as tc
from helpers import assert_same, flip_data_bit, small_model, train
from ranks import run_ranks


def new_state():
    model = small_model()
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def go_on(run, losses, *, back_to=None, **options):
    """Resumes, and saves a step for each loss. Returns the state."""
    with tc.Manager(run, state := new_state(), metric="loss", **options) as manager:
        manager.restore(step=back_to)
        for step, loss in losses.items():
            train(state["model"], state["optimizer"], [step])
            manager.save(step, {"loss": loss})
    return state


def standing(run):
    with tc.Manager(run, state := new_state(), read_only=True) as manager:
        manager.restore()
        weights = state["model"].state_dict(), state["optimizer"].state_dict()
        return manager.steps(), manager.best_step(), weights


@pytest.fixture
def run(tmp_path):
    go_on(tmp_path / "run", {1: 0.9, 2: 0.2, 3: 0.5})
    return tmp_path / "run"


def test_a_copy_follows_its_run_through_new_steps_metrics_and_rollbacks(run, path):
    (run / "logs").mkdir()
    (run / "logs/events").write_text("1")
    (run / "2/notes.txt").write_text("good")
    report = tc.copy(run, path)
    assert report.copied == [str(path / it) for it in "321"]
    assert sorted(report.other_files) == [str(path / "2/notes.txt"), str(path / "logs/events")]
    assert_same(standing(path), standing(run))
    assert tc.copy(run, path) == tc.CopyReport([], report.copied, [], 0)

    go_on(run, {4: 0.6, 5: 0.1})
    assert tc.copy(run, path).copied == [str(path / "5"), str(path / "4")]
    go_on(run, {3: 0.7}, back_to=2, keep_last=2, keep_best=1)
    assert not (run / "5").exists()
    assert tc.copy(run, path).copied == [str(path / "3")]
    assert_same(standing(path)[1:], standing(run)[1:])
    with tc.Manager(run, new_state(), metric="loss") as manager:
        manager.restore()
        manager.save(3, {"loss": 0.01})
    tc.copy(run, path)
    assert standing(path)[:2] == ([1, 2, 3], 3)
    assert (path / "5").exists()


def test_a_run_goes_on_from_its_copy_and_comes_back(run, path):
    tc.copy(run, path)
    state = go_on(path, {4: 0.1})
    assert tc.copy(run, path).copied == []
    assert tc.copy(path, run).copied == [str(run / "4")]
    assert_same(standing(run)[2][0], state["model"].state_dict())


def test_named_steps_and_a_lone_checkpoint(run, path, tmp_path):
    tc.copy(run, path, step=["best", 1])
    assert standing(path)[:2] == ([1, 2], 2)
    tc.copy(run / "3", tmp_path / "one")
    assert not tc.diff(run / "3", tmp_path / "one")


def test_runs_are_never_mixed(run, path, tmp_path):
    go_on(tmp_path / "other", {7: 0.1})
    with pytest.raises(tc.AlreadyExistsError, match="another run"):
        tc.copy(run, tmp_path / "other")
    tc.copy(run, path)
    go_on(path, {5: 0.1})
    go_on(run, {4: 0.1})
    with pytest.raises(tc.AlreadyExistsError, match="gone on by itself"):
        tc.copy(run, path)
    with pytest.raises(tc.AlreadyExistsError, match="no earlier copy"):
        tc.copy(run / "1", path / "2")
    with pytest.raises(tc.InvalidArgumentError, match="into itself"):
        tc.copy(run, run / "backup")


def test_damage_is_not_copied_and_stops_no_other_step(run, path):
    flip_data_bit(run / "2")
    with pytest.raises(tc.CorruptionError, match=r"fails its checksum in .*run/2/"):
        tc.copy(run, path)
    assert sorted(it.name for it in path.iterdir()) == ["1", "3"]


def test_a_copy_that_has_lost_a_file_is_made_again(run, path):
    tc.copy(run, path)
    next(path.glob("3/*.safetensors")).unlink()
    assert tc.copy(run, path).copied == [str(path / "3")]
    tc.verify(path)


def inodes(run):
    return len({it.stat().st_ino for it in run.glob("*/*.safetensors")})


def test_shared_files_stay_shared(tmp_path, path):
    state = {"base": torch.nn.Linear(99, 99).requires_grad_(False), "w": torch.zeros(3)}
    with tc.Manager(run := tmp_path / "run", state, reuse=True) as manager:
        for step in (1, 2, 3):
            state["w"] += 1
            manager.save(step)
            manager.wait()
            if step > 1:
                tc.copy(run, path)
    assert inodes(path) == inodes(run) == 4
    tc.trim(path, exclude="w")
    assert inodes(path) == 2
    tc.trim(path, exclude="base.bias")
    assert inodes(path) == 3


def test_the_files_at_the_top_come_along_with_their_edits(path, tmp_path):
    options = {"assets": {"a/config.json": b"{}", "state.json": b"1"}, "expose_assets": True}
    tc.save(path, new_state(), safetensors={"model.safetensors": "model"}, **options)
    (path / "a/config.json").write_text("edited")
    tc.copy(path, tmp_path / "copied")
    assert tc.convert(path, tmp_path / "converted").left_out == {}
    with pytest.raises(tc.InvalidArgumentError, match=r"model\.safetensors' would lose some"):
        tc.trim(path, exclude="model.0")
    tc.trim(path, exclude="optimizer")
    for step in (path, tmp_path / "copied", tmp_path / "converted"):
        tc.verify(step)
        assert [(step / it).read_text() for it in options["assets"]] == ["edited", "1"]
        assert len(tc.load(step / "model.safetensors")) == 9


def test_a_copy_is_no_more_readable(run, path):
    run.chmod(0o700)
    (run / "notes").write_text("")
    tc.copy(run, path)
    assert not any(it.stat().st_mode & 0o077 for it in path.rglob("*") if it.is_file())


def test_trimming_spares_the_latest_and_keeps_the_ranking(run, tmp_path):
    shutil.copytree(run, before := tmp_path / "before")
    planned = tc.trim(run, exclude="optimizer", dry_run=True)
    assert not tc.diff(run / "1", before / "1")
    assert tc.trim(run, exclude="optimizer") == planned
    assert list(planned) == [str(run / "1"), str(run / "2")]
    assert tc.trim(run, exclude="optimizer") == {}
    assert_same(standing(run), standing(before))
    assert_same(tc.load(run, step="best"), tc.load(before, step=2, select="model"))
    assert (
        tc.inspect(run / "1").tensor_bytes
        == tc.inspect(before / "1").tensor_bytes - planned[str(run / "1")]
    )
    assert tc.copy(before, run).copied == []
    assert tc.copy(before, run, step=1).copied == [str(run / "1")]
    assert not tc.diff(run / "1", before / "1")


@pytest.mark.parametrize("key", ["optimizer", "optimizer.state"])
def test_a_trimmed_step_is_not_resumed(run, key):
    tc.trim(run, exclude=key, step="latest")
    with pytest.raises(tc.MismatchError, match=f"'{key}' has been trimmed"):
        go_on(run, {})
    with pytest.raises(tc.MismatchError, match="trimmed"):
        tc.restore(run, new_state(), strict=False)
    with pytest.raises(tc.MismatchError, match="trimmed"):
        tc.restore(run, {"o": new_state()["optimizer"]}, rename={"optimizer": "o"}, strict=False)
    tc.convert(run, half := run.with_name("half"), dtype=torch.float16)
    assert tc.inspect(half).trimmed == [key]
    tc.restore(run, new_state(), exclude="optimizer")
    tc.warm_start(run, small_model())
    go_on(run, {3: 0.1}, back_to=2)


def test_nothing_is_trimmed_for_a_wrong_key_or_beside_a_damaged_latest(run):
    with pytest.raises(tc.InvalidArgumentError, match="'optimiser', but there is no such key"):
        tc.trim(run, exclude=["optimizer", "optimiser"])
    flip_data_bit(run / "3")
    with pytest.raises(tc.CorruptionError, match="nothing was trimmed"):
        tc.trim(run, exclude="optimizer")
    assert list(tc.load(run / "1")) == ["model", "optimizer"]


def test_a_live_run_can_be_trimmed(path):
    with tc.Manager(path, new_state(), keep_last=40) as manager:
        for step in range(45):
            manager.save(step)
            if step == 41:
                manager.wait()
                assert len(tc.trim(path, exclude="optimizer")) == 39
        manager.wait()
        assert manager.steps() == [*range(5, 45)]
    assert len(list(path.iterdir())) == 40


def test_a_step_that_a_rollback_left_behind_stays_so_when_it_is_trimmed(run):
    go_on(run, {2: 0.3}, back_to=1)
    assert str(run / "3") in tc.trim(run, exclude="optimizer")
    assert standing(run)[0] == [1, 2]


def own_state(rank):
    mesh = dist.init_device_mesh("cpu", (2,))
    rows = dist.tensor.DTensor.from_local(torch.full((2, 3), rank), mesh, [dist.tensor.Shard(0)])
    return {"w": rows, "own": tc.PerRank(torch.tensor([rank])), "seen": rank}


def save_trim_and_restore(rank, path):
    tc.save(path, own_state(rank) | {"noise": torch.full([5], rank)}, group=dist.group.WORLD)
    if rank == 0:
        tc.trim(path, exclude="noise")
    dist.barrier()
    tc.restore(path, live := own_state(7), group=dist.group.WORLD)
    assert (live["w"].to_local()[0, 0], live["own"].value, live["seen"]) == (rank, rank, rank)


def test_each_rank_keeps_its_own_in_a_trimmed_step(path):
    run_ranks(2, save_trim_and_restore, path)


def test_steps_that_a_rollback_has_passed_by_do_not_count_in_the_copy(run, path):
    tc.copy(run, path)
    go_on(run, {7: 0.6, 8: 0.7}, back_to=1, keep_last=2)
    tc.copy(run, path)
    assert standing(path)[:2] == ([1, 7, 8], 7)


def test_a_run_comes_back_over_the_steps_that_it_had_left_behind(run, path):
    go_on(run, {2: 0.3}, back_to=1)
    tc.copy(run, path)
    go_on(path, {3: 0.1})
    assert tc.copy(path, run).copied == [str(run / "3")]
    assert_same(standing(run), standing(path))


def test_a_trainers_runs_are_not_mixed_and_a_pruned_one_is_followed(tmp_path, path):
    for name, step in [("a", 8), ("b", 2)]:
        tc.save(tmp_path / name / f"checkpoint-{step}", {"w": step})
    with pytest.raises(tc.AlreadyExistsError, match="another run"):
        tc.copy(tmp_path / "a", tmp_path / "b")
    tc.copy(tmp_path / "a", path)
    tc.save(tmp_path / "a/checkpoint-9", {"w": 9})
    tc.remove(tmp_path / "a/checkpoint-8")
    assert tc.copy(tmp_path / "a", path).copied == [str(path / "checkpoint-9")]


def test_other_files_follow_at_once_and_replace_no_strangers(run, path, tmp_path):
    for text in ("one", "one and two", "ONE AND TWO"):
        (run / "log").write_text(text)
        tc.copy(run, path)
        assert (path / "log").read_text() == text
    (path / "log").write_text("its own")
    assert tc.copy(run, path).other_files == []
    (other := tmp_path / "other").mkdir()
    (other / "log").write_text("of another run")
    (run / "log").touch()
    with pytest.raises(tc.AlreadyExistsError, match="other/log' exists"):
        tc.copy(run, other)
    assert [it.name for it in other.iterdir()] == ["log"]


def test_trimming_again_removes_what_a_killed_trim_has_left(run, tmp_path):
    shutil.copy(old := next(run.glob("1/*.safetensors")), tmp_path / "old")
    tc.trim(run, exclude="optimizer")
    shutil.copy(tmp_path / "old", old)
    tc.trim(run, exclude="optimizer")
    assert not old.exists()


@pytest.mark.parametrize("steps", [[1], [1, 2, 3], [7]])
def test_a_new_run_of_the_same_path_does_not_go_over_the_copy_of_the_old(run, path, steps):
    tc.copy(run, path)
    before = standing(path)
    go_on(run, dict.fromkeys(steps, 0.1), overwrite=True)
    with pytest.raises(tc.AlreadyExistsError, match="an earlier run of the same path"):
        tc.copy(run, path)
    assert_same(standing(path), before)
