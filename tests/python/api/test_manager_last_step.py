"""Closing saves the last step, and never another state under its number."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torchcairn as tc
from helpers import assert_same, resumed, run_python, run_with, small_model, train
from ranks import record_warnings, run_ranks


def test_it_is_saved_with_its_metrics_and_prunes_nothing(path):
    state = {"x": torch.zeros(3)}
    with tc.Manager(path, state, every_steps=10, keep_last=1) as manager:
        for step in range(1, 26):
            state["x"].fill_(step)
            manager.save(step, {"loss": torch.tensor(step)}, metadata={"at": step})
    assert (manager.steps(), resumed(path)[1]) == ([20, 25], 25)
    info = tc.inspect(manager.path(25))
    assert (info.metrics, info.metadata) == ({"loss": 25}, {"at": 25})


@pytest.mark.parametrize("every_steps", [5, 10])
@pytest.mark.parametrize("force", [False, True])
def test_its_calls_add_up_whether_or_not_the_first_was_due(path, every_steps, force):
    def write(name):
        return lambda folder: (folder / name).open("x").close()

    with tc.Manager(path, small_model(), every_steps=every_steps, assets=write("run")) as manager:
        manager.save(14, {"early": 1}, metadata={"early": 1}, assets={"early": b""})
        manager.save(15, {"loss": 1}, metadata={"at": {"step": 15}}, assets=write("first"))
        force |= every_steps == 5
        manager.save(15, {"f1": 2}, force=force, metadata={"at": {"end": 1}}, assets=write("last"))
    info = tc.inspect(manager.path(15))
    assert (info.metrics, info.metadata) == ({"loss": 1, "f1": 2}, {"at": {"step": 15, "end": 1}})
    assert sorted(info.assets) == ["first", "last", "run"]


@pytest.mark.parametrize("force", [False, True])
def test_a_callback_that_is_made_anew_for_each_call_finds_an_empty_directory(path, tmp_path, force):
    (vocabulary := tmp_path / "vocabulary").mkdir()
    (vocabulary / "words").write_text("mine")

    def write(folder, number):
        (folder / "notes").mkdir()
        (folder / "notes" / f"only-{number}").write_text("")
        (folder / "notes" / "number").write_text(str(number))
        (folder / "linked").symlink_to(vocabulary)

    with tc.Manager(path, small_model(), every_steps=10, assets=lambda to: write(to, 0)) as manager:
        manager.save(5, assets=lambda to: write(to, 1))
        manager.save(5, force=force, assets=lambda to: write(to, 2))
    notes = [f"notes/{it}" for it in ("number", "only-0", "only-1", "only-2")]
    assert sorted(tc.inspect(manager.path(5)).assets) == ["linked/words", *notes]
    assert tc.load_asset(manager.path(5), "notes/number") == b"2"
    assert (vocabulary / "words").read_text() == "mine"


@pytest.mark.parametrize("force", [False, True])
def test_a_file_that_was_deleted_after_its_call_is_refused_once_the_step_is_saved(
    path, tmp_path, force
):
    (report := tmp_path / "report").write_text("")
    manager = tc.Manager(path, small_model(), every_steps=10)
    assert not manager.save(5, assets={"report": report, "kept": b""})
    report.unlink()
    with pytest.raises(tc.InvalidArgumentError, match=r"step 5 was saved.*'report' has no file"):
        manager.save(5, force=True) if force else manager.close()
    manager.close()
    assert manager.steps() == [5]
    assert list(tc.inspect(manager.path(5)).assets) == ["kept"]


def writing(*names):
    def write(folder):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(name)

    return write


@pytest.mark.parametrize(("earlier", "later"), [("a", "a/b"), ("a/b", "a"), ("a/b/c", "a/b")])
def test_a_later_callback_may_put_a_file_in_a_directorys_place_or_the_reverse(path, earlier, later):
    with tc.Manager(path, small_model(), every_steps=10) as manager:
        manager.save(5, assets=writing(earlier, "other"))
        manager.save(5, assets=writing(later))
    assert sorted(tc.inspect(manager.path(5)).assets) == [later, "other"]


def test_a_second_callback_may_link_to_its_own_files_and_to_the_programs(path, tmp_path):
    writing("mine/words")(tmp_path)

    def link(folder):
        writing("first")(folder)
        (folder / "latest").symlink_to(folder / "first")
        (folder / "tokens").symlink_to(tmp_path / "mine")

    def become_link(folder):
        folder.rmdir()
        folder.symlink_to(tmp_path / "mine")

    with tc.Manager(
        path, small_model(), every_steps=10, assets=writing("tokens/merges")
    ) as manager:
        manager.save(5, assets=link)
        manager.save(5, assets=become_link)
    names = ["first", "latest", "tokens/merges", "tokens/words", "words"]
    assert sorted(tc.inspect(manager.path(5)).assets) == names
    assert (tmp_path / "mine/words").exists()


def test_a_private_directory_of_one_callback_stays_private(path):
    def write_privately(folder):
        writing("notes/secret")(folder)
        (folder / "notes").chmod(0o700)

    with tc.Manager(path, small_model(), assets=writing("notes/public")) as manager:
        manager.save(1, assets=write_privately)
    (secret,) = Path(path).rglob("secret")
    assert secret.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("use", [shutil.copy, os.symlink])
def test_a_callback_whose_file_was_deleted_does_not_cost_the_step(path, tmp_path, use):
    (report := tmp_path / "report").write_text("")
    manager = tc.Manager(path, small_model(), every_steps=10, assets=writing("kept"))
    manager.save(5, assets=lambda folder: use(report, folder / "report"))
    report.unlink()
    with pytest.raises(tc.InvalidArgumentError, match=r"step 5 was saved.*(report|No such file)"):
        manager.close()
    assert list(tc.inspect(manager.path(5)).assets) == ["kept"]


def delete_on_the_first_rank_alone(rank, path, folder):
    (report := folder / f"report-{rank}").write_text("")
    manager = tc.Manager(path, small_model(), every_steps=10)
    manager.save(5, assets={"report": report, "kept": b"", "broken": fail_halfway})
    if rank == 0:
        report.unlink()
    with pytest.raises(tc.InvalidArgumentError, match="step 5 was saved"):
        manager.close()


def test_the_ranks_need_not_agree_on_whether_a_file_has_gone(path, tmp_path):
    run_ranks(2, delete_on_the_first_rank_alone, path, tmp_path)
    assert list(tc.inspect(path, step=5).assets) == ["kept"]


def test_a_call_that_fails_leaves_what_earlier_calls_have_brought(path, tmp_path):
    with tc.Manager(path, small_model(), every_steps=10) as manager:
        manager.save(5, {"loss": 1.0}, metadata={"a": 1}, assets={"first": b""})
        with pytest.raises(tc.NotFoundError):
            manager.save(5, force=True, assets={"typo": tmp_path / "typo"})
        assert manager.save(5, force=True, assets={"last": b""})
    info = tc.inspect(manager.path(5))
    assert (info.metrics, info.metadata) == ({"loss": 1.0}, {"a": 1})
    assert sorted(info.assets) == ["first", "last"]


def test_it_has_the_newest_of_two_reports(path):
    with tc.Manager(path, small_model(), every_steps=10) as manager:
        manager.report({"loss": 0.5})
        assert not manager.save(5)
        manager.report({"loss": 0.25})
    assert tc.inspect(manager.path(5)).metrics == {"loss": 0.25}


def fail_halfway(folder):
    writing("half")(folder)
    int("x")


@pytest.mark.parametrize("bad", [fail_halfway, {"../x": b""}, {"x": object()}, {"first/x": b""}])
def test_an_earlier_calls_bad_asset_costs_nothing_else(path, bad):
    calls = []
    with tc.Manager(path, small_model(), every_steps=10) as manager:
        manager.save(5, {"loss": 1.0}, metadata={"a": 1}, assets={"first": b""})
        manager.save(5, assets=bad)
        with pytest.raises(tc.InvalidArgumentError, match=r"step 5 was saved.*x"):
            manager.save(5, force=True, assets={"last": calls.append})
        manager.save(5, {"late": 2.0}, force=True, assets={"added": b""})
    info = tc.inspect(manager.path(5))
    assert (info.metrics, info.metadata) == ({"loss": 1.0, "late": 2.0}, {"a": 1})
    assert sorted(info.assets) == ["added", "first"]
    assert len(calls) == 1


@pytest.mark.parametrize("earlier", [writing("z/config"), {"z": writing("config")}, {"z": b""}])
def test_an_earlier_calls_file_gives_way_to_an_asset_of_its_name(path, earlier):
    manager = tc.Manager(path, small_model(), every_steps=10, assets={"z/config": b"mine"})
    manager.save(5, assets=earlier)
    with pytest.raises(tc.InvalidArgumentError, match=r"step 5 was saved.*is taken"):
        manager.close()
    assert tc.load_asset(manager.path(5), "z/config") == b"mine"


def test_it_has_the_metadata_and_the_assets_of_the_moment_of_its_call(path):
    metadata, assets = {"seen": [1]}, {"notes": b""}
    with tc.Manager(path, small_model(), every_steps=10) as manager:
        manager.save(5, metadata=metadata, assets=assets)
        metadata["seen"].append(object())
        assets.clear()
    info = tc.inspect(manager.path(5))
    assert (info.metadata, list(info.assets)) == ({"seen": [1]}, ["notes"])


@pytest.mark.parametrize(
    "bad",
    [
        {"metadata": object()},
        {"assets": Path("notes")},
        {"assets": {3: b""}},
        {"metrics": {"x": "y"}},
        {"metrics": {0: torch.ones(1)}},
        {"metrics": {"x": torch.ones(2)}},
        {"metrics": {"x": torch.tensor(1j)}},
    ],
)
def test_bad_arguments_are_refused_by_their_own_call(path, bad):
    with tc.Manager(path, small_model(), every_steps=10) as manager:
        manager.save(4, metadata={"of": 4})
        with pytest.raises(tc.InvalidArgumentError, match=next(iter(bad))):
            manager.save(5, **bad)
    assert tc.inspect(manager.path(5)).metadata is None


def test_a_mistake_of_the_due_call_leaves_what_earlier_calls_have_brought(path):
    with tc.Manager(path, small_model(), every_steps=10) as manager:
        manager.save(5, {"loss": 1.0}, assets={"first": b""})
        with pytest.raises(ValueError, match="x"):
            manager.save(5, force=True, assets=fail_halfway)
        assert manager.save(5, force=True)
    info = tc.inspect(manager.path(5))
    assert (info.metrics, list(info.assets)) == ({"loss": 1.0}, ["first"])


def test_a_step_that_is_saved_without_a_refused_tensor_has_the_callbacks_files(path):
    state = {"w": torch.zeros(2), "later": None}
    with tc.Manager(path, state, assets=writing("kept")) as manager:
        state["later"] = torch.empty(2, device="meta")
        with pytest.raises(tc.UnsupportedError, match="saved without"):
            manager.save(1)
    assert list(tc.inspect(manager.path(1)).assets) == ["kept"]


def test_a_file_that_the_due_call_itself_names_must_exist(path, tmp_path):
    with tc.Manager(path, small_model()) as manager, pytest.raises(tc.NotFoundError, match="typo"):
        manager.save(1, assets={"report": tmp_path / "typo"})


@pytest.mark.parametrize("late", ["metrics", "assets", "refused"])
def test_a_late_call_for_a_saved_step_does_not_displace_it(path, late):
    state = {"x": torch.zeros(3)}
    with tc.Manager(path, state, every_steps=10) as manager:
        for step in range(1, 26):
            state["x"].fill_(step)
            manager.save(step, {"loss": step}, metadata={"at": step})
        if late == "metrics":
            manager.save(20, {"val": 1})
        elif late == "assets":
            manager.save(20, {"val": 1}, force=True, assets={"report": b""})
        else:
            with pytest.raises(tc.InvalidArgumentError, match="is at step 20 already"):
                manager.save(10, {"val": 1})
    info = tc.inspect(manager.path(25))
    assert (info.metrics, info.metadata, list(info.assets)) == ({"loss": 25}, {"at": 25}, [])
    assert tc.load(manager.path(25))["x"].tolist() == [25] * 3
    earlier = tc.inspect(manager.path(20))
    assert earlier.metrics == {"loss": 20} | ({} if late == "refused" else {"val": 1})
    assert earlier.metadata == {"at": 20}


def test_a_normal_exit_saves_it_and_an_error_does_not(path):
    code = """
        import torch, torchcairn as tc
        manager = tc.Manager(sys.argv[1], {"x": torch.full((3,), 7.0)}, every_steps=10)
        manager.save(7)
        assert sys.argv[2] == "normal"
        """
    run_python(code, path, "error", check=False)
    assert resumed(path)[1] is None
    run_python(code, path, "normal")
    assert resumed(path)[1] == 7


def step_once_more(model, optimizer):
    train(model, optimizer, [9])


def write_through_data(model, _optimizer):
    for parameter in model.parameters():
        parameter.data.mul_(2)


def load_other_weights(model, _optimizer):
    model.load_state_dict(small_model(1).state_dict())


def replace_a_layer(model, _optimizer):
    model[1].running_mean = torch.zeros(8)


@pytest.mark.parametrize(
    "change", [step_once_more, write_through_data, load_other_weights, replace_a_layer]
)
def test_a_state_that_has_changed_is_not_saved_under_its_number(path, caplog, change):
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters())
    with tc.Manager(path, {"model": model, "optimizer": optimizer}, every_steps=2) as manager:
        for step in (1, 2, 3):
            train(model, optimizer, [step])
            manager.save(step)
        change(model, optimizer)
    assert manager.steps() == [2]
    assert "step 3 was not due, and closing cannot save it" in caplog.text


def test_a_job_may_restore_its_best_step_before_it_closes(path):
    state = {"x": torch.zeros(3)}
    with tc.Manager(path, state, every_steps=2, keep_best=1, metric="loss") as manager:
        for step in range(1, 6):
            state["x"].fill_(step)
            manager.save(step, {"loss": step})
        manager.restore(manager.best_step())
    assert (state["x"][0], manager.steps(), resumed(path)[1]) == (2, [2, 4], 4)


def test_a_save_that_is_not_due_does_not_walk_the_state(path):
    class Counted:
        calls = 0

        def state_dict(self):
            Counted.calls += 1
            return {}

        def load_state_dict(self, _saved):
            pass

    with tc.Manager(path, {"it": Counted()}, every_steps=1000, background=False) as manager:
        before = Counted.calls
        assert not any(manager.save(step) for step in range(1, 50))
        assert Counted.calls == before


@pytest.mark.parametrize(("reports", "steps"), [(True, [0, 1, 2]), (False, [0, 1])])
def test_an_epoch_that_was_reported_before_a_break_is_kept(path, reports, steps):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters())
    with tc.Manager(path, {"model": model}) as manager:
        for epoch in manager.epochs(9):
            train(model, optimizer, [epoch])
            if reports:
                manager.report({"loss": epoch})
            if epoch == 2:
                break
    assert manager.steps() == steps
    if reports:
        assert_same(tc.load(manager.path(2))["model"], model.state_dict())


def close_on_ranks(rank, path, trouble):
    warnings = record_warnings()
    state = {"x": tc.PerRank(torch.zeros(3))}
    manager = tc.Manager(path, state, every_steps=10, timeout=3)
    manager.save(7)
    if rank == 1 and trouble == "change":
        state["x"].value.add_(1)
    if rank == 1 and trouble == "error":
        with pytest.raises(ZeroDivisionError), manager:
            print(1 / 0)
    elif rank == 0 or trouble != "absence":
        manager.close()
    dist.barrier()
    return manager.steps(), sum("closing cannot save it" in it for it in warnings())


@pytest.mark.parametrize("trouble", [None, "change", "error", "absence"])
def test_it_takes_every_rank(path, trouble):
    (steps, warned), _ = run_ranks(2, close_on_ranks, path, trouble)
    assert (steps, warned) == (([], 1) if trouble else ([7], 0))


def test_a_rerun_that_never_restored_is_not_silently_skipped(path):
    run_with(path, [7])
    with pytest.raises(tc.InvalidArgumentError, match="at step 7 already"):
        run_with(path, [7], every_steps=10)
