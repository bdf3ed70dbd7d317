"""A step that is passed to save() again, with force."""

import shutil
from pathlib import Path

import pytest
import torch

import torchcairn as tc
from helpers import assert_same, data_files, flip_data_bit, small_model, train
from node_jobs import run_job
from ranks import run_ranks


def force_a_saved_step(rank, path, options):
    model = small_model()
    with tc.Manager(path, {"model": model, "rng": tc.RNG()}, metric="loss", **options) as manager:
        for step in (1, 2, 3):
            manager.save(step, {"rate": 0.5}, metadata="first")
        assert not manager.save(3, {"loss": 1}, force=True)
        assert manager.save(3, force=True, assets={"card": b"final"} if rank == 0 else None)
        model.load_state_dict(small_model(1).state_dict())
        assert not manager.save(3, {"of the average": 2}, force=True)
        for extras in ({}, {"metadata": "second"}):
            with pytest.raises(tc.InvalidArgumentError, match=r"'model\..*' has changed since"):
                manager.save(3, force=True, **extras)
    assert (manager.steps()[-1], manager.best_step()) == (3, 3)
    assert tc.load_asset(path, "card") == b"final"
    assert tc.inspect(path).metrics == {"rate": 0.5, "loss": 1, "of the average": 2}
    assert_same(dict(tc.load(path)["model"]), dict(small_model().state_dict()))
    tc.verify(path)


@pytest.mark.parametrize("option", ["background", "deltas", "node_directory"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_step_that_is_added_to_keeps_its_metadata_and_assets(tmp_path, option, restarts):
    def write_folder(*names):
        return lambda folder: [Path(folder, it).write_text(it) for it in names]

    options = {option: tmp_path / "node" if option == "node_directory" else True}
    options["assets"] = {"of the run": b"0"}
    manager = tc.Manager(tmp_path / "run", small_model(), **options)
    first = {"config": {"lr": 1}, "card": b"first", "words": write_folder("old")}
    manager.save(1)
    manager.save(2, metadata={"epoch": 2, 5: "first"}, assets=first)
    if restarts:
        manager.close()
        manager = tc.Manager(tmp_path / "run", small_model(1), **options)
        manager.restore()
    with manager:
        manager.save(2, force=True, assets={"card": b"first", "words": write_folder("new")})
        for name in ("card", "card/below", "words"):
            with pytest.raises(tc.AlreadyExistsError, match="Give the new one another name"):
                manager.save(2, force=True, metadata={6: 6}, assets={"a": b"", name: b"final"})
        manager.save(2, force=True, assets={"a": b"again"})
        manager.save(2, force=True, metadata={5: "final", "is_final": True})
    info = tc.inspect(manager.path(2))
    assert info.metadata == {"epoch": 2, 5: "final", "is_final": True}
    assert {it: tc.load_asset(manager.path(2), it) for it in info.assets} == {
        "of the run": b"0",
        "config": {"lr": 1},
        "card": b"first",
        "words/old": b"old",
        "words/new": b"new",
        "a": b"again",
    }
    tc.verify(manager.path(2))


def test_a_private_asset_stays_private_when_its_step_is_added_to(tmp_path):
    (secret := tmp_path / "secret").write_text("key")
    secret.chmod(0o600)
    options = {"node_directory": tmp_path / "node", "persist_every": 100}
    with tc.Manager(tmp_path / "run", small_model(), **options) as manager:
        manager.save(1)
        manager.save(2, assets={"secret": secret})
        manager.save(2, force=True, assets={"later": secret})
    for name in ("secret", "later"):
        (stored,) = (tmp_path / "run" / "2").rglob(name)
        assert stored.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("loads_itself", [False, True])
def test_other_weights_do_not_replace_a_restored_step(path, loads_itself):
    with tc.Manager(path, small_model()) as manager:
        manager.save(1)
    model = small_model(1)
    if loads_itself:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    with tc.Manager(path, model) as manager:
        manager.restore()
        assert manager.save(1, force=True, metadata="as it was")
        manager.restore()
        model.load_state_dict(small_model(2).state_dict())
        with pytest.raises(tc.InvalidArgumentError, match="has changed since"):
            manager.save(1, force=True, metadata="other")
    assert_same(dict(tc.load(path)), dict(small_model().state_dict()))


@pytest.mark.parametrize("option", ["background", "deltas", "reuse", "node_directory"])
def test_forcing_a_saved_step_never_drops_what_is_new(tmp_path, option):
    options = {option: tmp_path / "node" if option == "node_directory" else True}
    force_a_saved_step(0, tmp_path / "alone", options)
    run_ranks(2, force_a_saved_step, tmp_path / "ranks", options)


def trained_state():
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, range(2))
    return {"model": model, "opt": optimizer, "epoch": 3}


@pytest.mark.parametrize(
    ("of_manager", "of_restore"),
    [
        ({}, {"select": "model"}),
        ({}, {"exclude": "epoch"}),
        ({"exclude": "opt"}, {}),
        ({"store_as": {"model": torch.bfloat16}}, {}),
        ({}, {"strict": False}),
        ({}, {"cast": True}),
    ],
)
def test_adding_to_a_step_leaves_its_state_as_it_is(path, of_manager, of_restore):
    exposed = {"safetensors": {"model.safetensors": "model"}, "expose_assets": True}
    with tc.Manager(path, trained_state(), **exposed) as manager:
        manager.save(1)
    before, live = tc.load(path), trained_state() | {"epoch": 0}
    if "cast" in of_restore:
        live["model"].half()
    with tc.Manager(path, live, **of_manager) as manager:
        manager.restore(**of_restore)
        live["epoch"] = 9
        assert manager.save(1, {"accuracy": 1}, force=True, assets={"report": b"good"})
    assert_same(tc.load(path), before)
    assert tc.inspect(path).metrics == {"accuracy": 1}
    assert (path / "1" / "report").read_bytes() == tc.load_asset(path, "report") == b"good"
    assert (path / "1" / "model.safetensors").exists()


def test_a_copy_gets_what_has_been_added_since(tmp_path):
    with tc.Manager(tmp_path / "run", small_model()) as manager:
        manager.save(1, metadata={"epoch": 1})
        manager.wait()
        tc.copy(tmp_path / "run", tmp_path / "copy")
        manager.save(1, force=True, metadata={"is_final": True}, assets={"report": {"good": 1}})
    tc.copy(tmp_path / "run", tmp_path / "copy")
    assert tc.inspect(tmp_path / "copy").metadata == {"epoch": 1, "is_final": True}
    assert tc.load_asset(tmp_path / "copy", "report") == {"good": 1}


def add_to(run, *metrics, **extras):
    with tc.Manager(run, small_model()) as manager:
        manager.save(manager.restore() or 1, *metrics, force=True, **extras)


def test_metadata_is_joined_at_any_depth_and_never_dropped(path):
    add_to(path, metadata={"config": {"lr": 1, "decay": 2}})
    add_to(path, metadata={"config": {"lr": 3}})
    with pytest.raises(tc.AlreadyExistsError, match="only a dict can be added to a dict"):
        add_to(path, metadata="a note")
    assert tc.inspect(path).metadata == {"config": {"lr": 3, "decay": 2}}


def test_a_backup_does_not_undo_what_its_original_has_got(tmp_path):
    run, backup = tmp_path / "run", tmp_path / "backup"
    add_to(run, metadata={"status": "training"})
    tc.copy(run, backup)
    add_to(run, metadata={"status": "approved"})
    for source, target in ((backup, run), (run, backup)):
        tc.copy(source, target)
        assert tc.inspect(target).metadata == {"status": "approved"}
    add_to(run, assets={"report": b"one"})
    add_to(backup, assets={"report": b"another"})
    with pytest.raises(tc.AlreadyExistsError, match="has the asset 'report' already"):
        tc.copy(run, backup)


@pytest.mark.parametrize(
    ("metrics", "extras"), [({"test": 1}, {}), ({}, {"metadata": 1}), ({}, {"assets": {"a": b""}})]
)
def test_a_repair_does_not_drop_what_only_the_copy_has(tmp_path, metrics, extras):
    add_to(tmp_path / "run")
    tc.copy(tmp_path / "run", tmp_path / "copy")
    add_to(tmp_path / "copy", metrics, **extras)
    data_files(tmp_path / "copy" / "1")[0].unlink()
    with pytest.raises(tc.AlreadyExistsError, match="Move it away"):
        tc.copy(tmp_path / "run", tmp_path / "copy")


@pytest.mark.parametrize("damage", [Path.unlink, lambda it: it.write_bytes(b"g")])
def test_copying_again_repairs_an_asset(tmp_path, damage):
    add_to(tmp_path / "run", assets={"in/report": b"good"})
    tc.copy(tmp_path / "run", tmp_path / "copy")
    damage(next((tmp_path / "copy").rglob("report")))
    tc.copy(tmp_path / "run", tmp_path / "copy")
    assert tc.load_asset(tmp_path / "copy", "in/report") == b"good"


@pytest.mark.parametrize("private", [".", "1", "1/manifest*"])
def test_an_addition_is_as_private_in_a_copy_as_in_its_original(tmp_path, private):
    add_to(run := tmp_path / "run")
    tc.copy(run, tmp_path / "copy")
    place = run if private == "." else next(run.glob(private))
    place.chmod(place.stat().st_mode & 0o700)
    add_to(run, metadata={"customer": "secret"}, assets={"report": b"secret"})
    tc.copy(run, tmp_path / "copy")
    files = [it for it in (tmp_path / "copy").rglob("*") if it.is_file()]
    assert [it.stat().st_mode & 0o077 for it in files if b"secret" in it.read_bytes()] == [0, 0]


@pytest.mark.parametrize("damaged", ["data", "asset"])
@pytest.mark.parametrize("way", ["back", "named", "alone"])
def test_a_repair_finds_damage_that_keeps_the_size(tmp_path, damaged, way):
    add_to(run := tmp_path / "run", assets={"report": b"good"})
    tc.copy(run, backup := tmp_path / "backup")
    source, target = (backup, run) if way == "back" else (run, backup)
    if way == "alone":
        source, target = source / "1", target / "1"
    step = 1 if way == "named" else None
    assert tc.copy(source, target, step=step).copied == []
    if damaged == "data":
        flip_data_bit(target if way == "alone" else target / "1")
    else:
        next(target.rglob("report")).write_bytes(b"evil")
    with pytest.raises(tc.CorruptionError):
        tc.verify(target)
    assert len(tc.copy(source, target, step=step).copied) == 1
    tc.verify(target)


@pytest.mark.parametrize("kind", ["metrics", "metadata"])
def test_a_repair_does_not_undo_a_newer_value(tmp_path, kind):
    add_to(run := tmp_path / "run", **{kind: {"accuracy": 1}})
    tc.copy(run, tmp_path / "backup")
    add_to(run, **{kind: {"accuracy": 2}})
    data_files(run / "1")[0].unlink()
    with pytest.raises(tc.AlreadyExistsError, match="Move it away"):
        tc.copy(tmp_path / "backup", run)
    assert getattr(tc.inspect(run), kind) == {"accuracy": 2}


def test_an_asset_that_is_damaged_does_not_pass_for_added(path):
    add_to(path)
    with tc.Manager(path, small_model()) as manager:
        manager.save(manager.restore(), force=True, assets={"report": b"good"})
        next(Path(path).rglob("report")).write_bytes(b"evil")
        with pytest.raises(tc.CorruptionError, match="report"):
            manager.save(1, force=True, assets={"report": b"good"})


def test_a_damaged_addition_holds_up_no_other_step(tmp_path):
    add_to(run := tmp_path / "run")
    tc.copy(run, tmp_path / "copy")
    add_to(run, assets={"report": b"good"})
    with tc.Manager(run, small_model()) as manager:
        manager.save(manager.restore() + 1)
    next(run.rglob("report")).write_bytes(b"evil")
    with pytest.raises(tc.CorruptionError, match="all was copied but what is damaged"):
        tc.copy(run, tmp_path / "copy")
    tc.verify(tmp_path / "copy" / "2")


def add_on_the_second_rank(rank, path):
    with tc.Manager(path, small_model()) as manager:
        manager.save(1)
        with pytest.raises(tc.InvalidArgumentError, match="rank 1 has the asset 'report'"):
            manager.save(1, force=True, assets={"report": b""} if rank == 1 else None)


def test_another_ranks_asset_is_not_silently_dropped(path):
    run_ranks(2, add_on_the_second_rank, path)


@pytest.mark.parametrize("best", [1, 2])
@pytest.mark.parametrize("extras", [{}, {"assets": {"report": b"good"}}])
def test_the_best_weights_do_not_replace_the_last_step(path, best, extras):
    with tc.Manager(path, model := small_model()) as manager:
        for step in (1, 2, 3):
            model.load_state_dict(small_model(step).state_dict())
            manager.save(step)
        manager.restore(best)
        with pytest.raises(tc.InvalidArgumentError, match="have not been trained"):
            manager.save(3, force=True, **extras)
    assert_same(dict(tc.load(path)), dict(small_model(3).state_dict()))


@pytest.mark.parametrize("force", [False, True])
def test_an_epoch_that_is_passed_after_a_break_keeps_its_report(path, force):
    with tc.Manager(path, {}) as manager:
        for epoch in manager.epochs(5):
            manager.report({"loss": epoch})
            if epoch == 2:
                break
        manager.save(2, force=force, metadata="stopped early")
    assert (tc.inspect(path).metrics, tc.inspect(path).metadata) == ({"loss": 2}, "stopped early")
    with tc.Manager(path, {}) as manager:
        assert list(manager.epochs(5)) == [3, 4]
    assert manager.steps() == [0, 1, 2, 3, 4]


def assign_others(state):
    state["model"].load_state_dict(small_model(1).state_dict(), assign=True)


def swap_data(state):
    state["model"].kept = [it.data for it in state["model"].parameters()]
    for parameter in state["model"].parameters():
        parameter.data = torch.zeros_like(parameter)


@pytest.mark.parametrize(
    "change",
    [
        assign_others,
        swap_data,
        lambda state: state["model"].half(),
        lambda state: state.update(model=small_model(1)),
        lambda state: state.pop("model"),
    ],
)
def test_other_tensors_do_not_replace_a_steps_weights(path, change):
    state = {"model": small_model()}
    with tc.Manager(path, state) as manager:
        manager.save(1)
        change(state)
        with pytest.raises(tc.InvalidArgumentError, match="has changed since"):
            manager.save(1, force=True, metadata="other")
    assert_same(dict(tc.load(path)["model"]), dict(small_model().state_dict()))


@pytest.mark.parametrize("extras", [{}, {"metadata": "final"}])
def test_renewed_statistics_are_not_silently_left_unsaved(path, extras):
    average = torch.optim.swa_utils.AveragedModel(model := small_model())
    with tc.Manager(path, {"model": model, "swa": average}) as manager:
        manager.save(1)
        torch.optim.swa_utils.update_bn([torch.randn(16, model[0].in_features)], average)
        with pytest.raises(tc.InvalidArgumentError, match=r"'swa\..*running_.*' has changed"):
            manager.save(1, force=True, **extras)


def test_statistics_do_not_pass_for_training_after_a_rollback(path):
    with tc.Manager(path, model := small_model()) as manager:
        for step in (1, 5):
            manager.save(step)
        manager.restore(1)
        model(torch.randn(16, model[0].in_features))
        with pytest.raises(tc.InvalidArgumentError, match="trained"):
            manager.save(5, force=True)


def test_the_same_weights_in_other_tensors_are_no_change(path):
    with tc.Manager(path, model := small_model()) as manager:
        manager.save(1)
        model.load_state_dict(small_model().state_dict(), assign=True)
        assert manager.save(1, force=True, metadata="the same")
    assert tc.inspect(path).metadata == "the same"


def test_a_later_state_does_not_replace_an_earlier_step(path):
    with tc.Manager(path, model := small_model(), every_steps=2) as manager:
        manager.save(2)
        model.load_state_dict(small_model(1).state_dict())
        assert not manager.save(3)
        assert manager.save(2, force=True, metadata="final")
    assert_same(dict(tc.load(path, step=2)), dict(small_model().state_dict()))


def test_a_state_that_cannot_be_stored_does_not_replace_its_step(path):
    state = {"model": small_model(), "epoch": 1}
    with tc.Manager(path, state) as manager:
        manager.save(1, metadata="first")
        state["epoch"] = object()
        with pytest.raises(tc.UnsupportedError, match="epoch"):
            manager.save(1, force=True, metadata="second")
    assert (tc.load(path)["epoch"], tc.inspect(path).metadata) == (1, "first")


def test_the_managers_own_extras_do_not_replace_those_of_the_step(path):
    with tc.Manager(path, {}, metadata={"of": "run"}, assets={"config": b"run"}) as manager:
        manager.save(1, metadata={"of": "step"}, assets={"config": b"step"})
        manager.save(1, force=True, assets={"report": b"good"})
        manager.save(2)
    for step, source in ((1, "step"), (2, "run")):
        assert tc.inspect(manager.path(step)).metadata == {"of": source}
        assert tc.load_asset(manager.path(step), "config") == source.encode()


def save_to_the_nodes(rank):
    rank.save(1)
    rank.manager.save(2, assets={"card": b"first"})
    rank.manager.wait()


def add_metadata(rank):
    with rank.manager as manager:
        assert manager.save(manager.restore(), force=True, metadata="final")


def test_a_step_is_added_to_after_the_loss_of_the_first_node(tmp_path):
    run_job(tmp_path, "ab", save_to_the_nodes)
    shutil.rmtree(tmp_path / "a")
    run_job(tmp_path, "ab", add_metadata)
    step = tmp_path / "run" / "2"
    assert (tc.inspect(step).metadata, tc.load_asset(step, "card")) == ("final", b"first")
