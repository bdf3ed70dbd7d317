"""Steps on the nodes' own directories, with real processes and gloo."""

import gc
import os
import resource
import shutil
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import torchcairn as tc
from helpers import flip_data_bit, resumed, run_python, run_with
from node_jobs import run_job, steps_on
from ranks import run_ranks


def save(rank, steps, offset=0):
    restored = rank.restore()
    rank.save(*steps, offset=offset)
    rank.manager.wait()
    return restored


def restore(rank, offset=0):
    return rank.restore(offset=offset), rank.warnings()


def persisted(folder):
    return tc.Manager(folder / "run", {}, read_only=True).steps()


def test_which_steps_reach_the_main_directory(tmp_path):
    options = {"node_directory": tmp_path / "node", "persist_every": 10, "every_steps": 3}
    manager = run_with(tmp_path / "run", range(1, 35), assets={"a/b.json": [1]}, **options)
    assert manager.steps() == [3, 12, 21, 30, 34]
    assert tc.load_asset(manager.path(21), "a/b.json") == [1]
    (on_node,) = steps_on(tmp_path / "node")
    for checkpoint in (on_node, manager.path(34)):
        tc.verify(checkpoint)
        assert tc.load(checkpoint)["x"].tolist() == [34] * 3
    manager = run_with(tmp_path / "run", range(35, 52), keep_last=2, **options)
    assert manager.steps() == [42, 51]


def test_the_last_step_is_persisted_after_a_look_at_an_older_one(tmp_path):
    options = {"node_directory": tmp_path / "node", "persist_every": 100}
    with tc.Manager(tmp_path / "run", {}, **options) as manager:
        for step in (100, 120):
            manager.save(step)
        assert manager.restore(100) == 100
    assert manager.steps() == [100, 120]


def test_a_resume_without_the_nodes_is_refused_while_they_may_be_further(tmp_path):
    model, run = torch.nn.Linear(2, 2), tmp_path / "run"
    state = {"model": model, "opt": torch.optim.SGD(model.parameters())}
    with tc.Manager(run, state, node_directory=tmp_path / "node", persist_every=100) as manager:
        for step in (1, 2):
            manager.save(step)
        manager.wait()
        with pytest.raises(tc.AlreadyExistsError, match=r"newer steps on its nodes.*run/1'"):
            tc.restore(run, state)
        assert tc.restore(run / "1", state).restored
        assert tc.restore(run, {"model": model}, select="model").restored
    assert tc.restore(run, state).restored


def restore_right_after_closing(rank, folder):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    state = {"model": model, "opt": torch.optim.SGD(model.parameters())}
    options = {"node_directory": folder / f"node{rank}", "persist_every": 100}
    for attempt in range(20):  # Rank 0 may or may not have recorded the closing by then.
        with tc.Manager(folder / f"run{attempt}", state, **options) as manager:
            for step in (1, 2):
                manager.save(step)
        assert tc.restore(folder / f"run{attempt}", state).restored


def test_every_rank_may_resume_from_a_run_that_it_has_closed(tmp_path):
    run_ranks(2, restore_right_after_closing, tmp_path)


def attach_late(rank, folder, nodes):
    torch.manual_seed(nodes == "abcd")
    layers = [torch.nn.Linear(600, 600) for _ in range(4)]
    model = torch.nn.Sequential(*layers[: 4 if nodes == "abcd" else 1])
    options = {"node_directory": folder / nodes[rank], "persist_every": 100}
    manager = tc.Manager(folder / "run", {"model": model}, background=False, **options)
    if manager.restore(strict=False) is not None:
        manager.save(2)
        model.extend(layers[1:])
    else:
        manager.save(1)
    return [it.weight.sum().item() for it in layers]


def test_keys_that_wait_for_a_child_are_fetched_too(tmp_path):
    saved = run_ranks(4, attach_late, tmp_path, "abcd")
    assert run_ranks(4, attach_late, tmp_path, "dbcx") == saved


def test_a_failed_copy_that_nobody_hears_of_fails_the_exit(tmp_path):
    code = """
        import pathlib, torchcairn as tc
        manager = tc.Manager(sys.argv[1], {}, node_directory=sys.argv[2], persist_every=10)
        pathlib.Path(sys.argv[1], "10").touch()
        manager.save(10)
        if sys.argv[3] == "dropped":
            del manager
        """
    for how in ("dropped", "open"):
        result = run_python(code, tmp_path / how, tmp_path / "node", how, check=False)
        assert (result.returncode, "step 10 did not reach" in result.stderr) == (1, True)


def test_a_signal_is_answered_in_the_main_directory(tmp_path):
    for has_saved_the_step in (False, True):
        options = {"node_directory": tmp_path / "node", "persist_every": 100, "overwrite": True}
        with tc.Manager(tmp_path / "run", {}, save_on_sigterm=True, **options) as manager:
            manager.save(2 if has_saved_the_step else 1)
            signal.raise_signal(signal.SIGTERM)
            manager.save(2)
            assert manager.should_stop
            assert (tmp_path / "run" / "2" / "manifest.pb").exists()


def test_loops_and_recovery_points_resume_from_the_node(tmp_path):
    code = """
        import os, torchcairn as tc
        manager = tc.Manager(sys.argv[1], {}, node_directory=sys.argv[2], persist_every=100)
        for fold in manager.epochs(2, name="fold"):
            for epoch in manager.epochs(3):
                print(fold, epoch, manager.recovery)
                if (fold, epoch, manager.recovery) == (1, 1, None):
                    manager.save_recovery(epoch, 7)
                    manager.wait()
                    sys.stdout.flush()
                    os._exit(0)
        """
    run_python(code, tmp_path / "run", tmp_path / "node")
    assert persisted(tmp_path) == [0]
    assert run_python(code, tmp_path / "run", tmp_path / "node").stdout == "1 1 (1, 7)\n1 2 None\n"
    assert persisted(tmp_path) == [0, 7], "the exit has closed the manager"


def test_a_run_that_is_only_on_its_nodes_is_a_run(tmp_path, caplog):
    options = {"node_directory": tmp_path / "node", "persist_every": 100}
    manager = tc.Manager(tmp_path / "run", {}, background=False, **options)
    (tmp_path / "run" / "5").touch()
    manager.save(5)
    with pytest.raises(tc.CheckpointError, match="step 5 did not reach"):
        manager.wait()
    (tmp_path / "run" / "5").unlink()
    del manager
    gc.collect()
    for away in ({}, options | {"node_directory": tmp_path / "not mounted"}):
        with pytest.raises(tc.CheckpointError, match=r"on its nodes.*overwrite=True"):
            tc.Manager(tmp_path / "run", {}, **away).restore()
    with pytest.raises(tc.AlreadyExistsError):
        tc.Manager(tmp_path / "run", {}, resume=False, **options)
    with pytest.raises(tc.InvalidArgumentError, match="is at step 5 already"):
        tc.Manager(tmp_path / "run", {}, **options).save(1)
    assert "step 5 is only on the nodes" in caplog.text
    assert resumed(tmp_path / "other", **options)[1] is None
    run_with(tmp_path / "other", [9], **options)
    assert tc.Manager(tmp_path / "run", {}, **options).restore() == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"node_directory": None, "copies": 2}, "need a node_directory"),
        ({"copies": 0}, "copies must be at least 1"),
        ({"persist_every": 0}, "persist_every must be at least 1"),
        ({"persist_every": 1.5}, "persist_every: expected int"),
        ({"node_directory": ""}, "is not a path"),
        ({"node_directory": 3}, "node_directory: expected"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        tc.Manager(tmp_path / "run", {}, **{"node_directory": tmp_path / "node"} | options)


def test_ranks_come_back_fewer_in_another_order_and_on_new_nodes(tmp_path):
    run_job(tmp_path, "abcd", save, [99, 100, 101, 102], assets={"notes.txt": b"x"})
    assert run_job(tmp_path, "dac", save, [103]) == [102] * 3
    assert run_job(tmp_path, "ecca", save, [104]) == [103] * 4
    assert run_job(tmp_path, "ce", restore) == [(104, [])] * 2
    assert persisted(tmp_path) == [99, 100]


def test_a_damaged_copy_is_passed_over_for_the_other(tmp_path):
    run_job(tmp_path, "abc", save, [1, 2])
    (step,) = steps_on(tmp_path / "a")
    damaged = flip_data_bit(step)
    (step / "manifest.pb").write_bytes(b"junk")
    (first, (warning,)), *others = run_job(tmp_path, "abc", restore)
    assert [first, *(it[0] for it in others)] == [2] * 3
    assert warning.startswith(f"passing over the copy of '{damaged.name}' below '{step.parent}'")


@pytest.mark.parametrize("restarts", [False, True])
def test_the_best_step_outlasts_a_failed_copy(tmp_path, restarts):
    options = {"node_directory": tmp_path / "node", "persist_every": 100}
    options |= {"keep_best": 2, "metric": "loss"}
    manager = tc.Manager(tmp_path / "run", {}, **options)
    manager.save(1, {"loss": 3})
    manager.wait()
    (obstacle := tmp_path / "run" / "2").touch()
    manager.save(2, {"loss": 1})
    with pytest.raises(tc.CheckpointError, match="step 2 did not reach"):
        manager.wait()
    manager.save(3, {"loss": 0.5})
    with pytest.raises(tc.CheckpointError, match="step 3 did not reach"):
        manager.wait()
    obstacle.unlink()
    if restarts:
        manager = tc.Manager(tmp_path / "run", {}, **options)
        assert manager.restore() == 3
    with manager:
        manager.save(4, {"loss": 4})
    assert (manager.steps(), manager.best_step()) == ([2, 3, 4], 3)


def test_a_reader_sees_the_nodes_and_disturbs_nobody(tmp_path):
    options = {"node_directory": tmp_path / "node", "persist_every": 100}
    state = {"x": torch.zeros(3)}
    with tc.Manager(tmp_path / "run", state, **options) as writer:
        for step in (1, 2, 3):
            state["x"].fill_(step)
            writer.save(step)
            writer.wait()
            for read_only in (True, False):
                reader, found = resumed(tmp_path / "run", read_only=read_only, **options)
                reader.close()
                assert (found, persisted(tmp_path)) == (step, [1])
    assert persisted(tmp_path) == [1, 3]


def test_the_nodes_find_their_run_by_any_path_and_with_one_record_damaged(tmp_path):
    run_job(tmp_path, "ab", save, [1, 2])
    (tmp_path / "link").symlink_to("run")
    assert run_job(tmp_path, "ab", restore, main=tmp_path / "link") == [(2, [])] * 2
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    os.truncate(moved / "run.pb", 9)
    assert run_job(tmp_path, "ab", restore, main=moved) == [(2, [])] * 2


def test_when_too_much_is_gone_all_fall_back_and_the_lost_nodes_never_count_again(tmp_path):
    run_job(tmp_path, "abcd", save, [100, 157])
    for restored, (warning,) in run_job(tmp_path, "ab", restore):
        assert restored == 100
        assert warning.endswith("so the run resumes from step 100. 57 steps were lost")
    assert "saved after step 100 are lost" in run_job(tmp_path, "x", restore)[0][1][0]
    run_job(tmp_path, "xy", save, [101], 5000)
    (first, (warning,)), *others = run_job(tmp_path, "abcx", restore, 5000)
    assert (first, others) == (101, [(101, [])] * 3)
    assert warning.startswith("a node has step 157, which does not count")


def test_a_step_beyond_repair_fails_at_each_restart_and_overwrite_frees_the_node(tmp_path):
    options = {"node_directory": tmp_path / "node", "persist_every": 100, "background": False}
    run_with(tmp_path / "run", [1], **options)
    for step in (*steps_on(tmp_path / "node"), tmp_path / "run" / "1"):
        flip_data_bit(step)
    for _ in range(2):
        with pytest.raises(tc.CorruptionError, match="To start afresh"):
            resumed(tmp_path / "run", **options)
    assert resumed(tmp_path / "run", overwrite=True, **options)[1] is None
    assert steps_on(tmp_path / "node") == []


def fill_node(rank):
    rank.save(1)
    rank.manager.wait()
    if rank.number == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    rank.save(2)
    with pytest.raises(tc.StorageError, match=r"rank 1: cannot write .*/b/.*Free some space"):
        rank.manager.wait()
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert rank.restore() == 1
    rank.save(2)
    rank.manager.close()


def test_a_full_node_is_an_error_on_all_ranks_that_loses_nothing(tmp_path):
    run_job(tmp_path, "abc", fill_node, columns=1000)
    assert persisted(tmp_path) == [1, 2]


# What a node's directory, or the main one, shows at each stage of the save of `step`.
STAGES = {
    "writing": "{node}/*/{step}.*/*-{rank}-0.safetensors",
    "sending": "{node}/*/{step}.*/*-{before}-0.safetensors",
    "committing": "{node}/*/{step}.*/manifest.pb",
    "starting to persist": "run/{step}/*.pending",
    "persisting": "run/{step}/*-{rank}-0.safetensors",
    "pruning": "run/{step}/manifest.pb",
}


def die_at(rank, folder, victim, stage, step):
    """Leaves word of what it has restored, since no rank will return."""
    (folder / "restored").write_text(str(rank.restore()))
    rank.save(step - 1)
    rank.manager.wait()
    dist.barrier()
    pattern = STAGES[stage].format(
        node=rank.node.name, step=step, rank=victim, before=(victim - 1) % 3
    )
    ends = STAGES["pruning"].format(step=step)

    def watch():
        while not any(folder.glob(pattern)) and not any(folder.glob(ends)):
            pass
        os.kill(os.getpid(), signal.SIGKILL)

    if rank.number == victim:
        threading.Thread(target=watch).start()
    rank.save(step)
    time.sleep(300)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_node_is_lost_at_every_stage_of_a_save(tmp_path, victim):
    options = {"columns": 300_000, "persist_every": 10, "keep_last": 1}
    allowed = {None}
    for number, stage in enumerate(STAGES, start=1):
        step = 10 * number
        run_job(tmp_path, "abc", die_at, tmp_path, victim, stage, step, dying=[victim], **options)
        assert (tmp_path / "restored").read_text() in map(str, allowed), stage
        shutil.rmtree(tmp_path / "abc"[victim])
        allowed = {step} if number > 3 else {step - 1, step}
    survivors = "abc".replace("abc"[victim], "")
    assert [it[0] for it in run_job(tmp_path, survivors, restore, **options)] == [step] * 2


def lose_peer(rank, how):
    rank.save(1)
    rank.manager.wait()
    dist.barrier()

    def watch():
        while not any(rank.node.glob("*/2.*/*-0-0.safetensors")):
            pass
        if how == signal.SIGSTOP and os.fork() == 0:  # The harness waits for this rank's end.
            time.sleep(6)
            os.kill(os.getppid(), signal.SIGKILL)
            os._exit(0)
        os.kill(os.getpid(), how)

    if rank.number == 1:
        threading.Thread(target=watch).start()
    rank.save(2)
    with pytest.raises(tc.GroupError, match="rank 1"):
        rank.manager.close()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_node_that_dies_or_freezes_during_a_transfer_is_named(tmp_path, how):
    run_job(tmp_path, "abc", lose_peer, how, dying=[1], columns=4_000_000, timeout=4)
    assert run_job(tmp_path, "ac", restore, columns=4_000_000)[0][0] == 1


def fail_alone(rank):
    rank.save(1, 2)
    rank.manager.wait()
    if rank.number == 1:
        with pytest.raises(ZeroDivisionError), rank.manager:
            print(1 / 0)
    return rank.warnings()


def test_an_error_on_one_rank_is_not_hidden_by_the_last_copy(tmp_path):
    warnings = run_job(tmp_path, "ab", fail_alone, timeout=2)[1]
    assert "the newest step stays on the nodes alone" in warnings[-1]
    assert "local=True" not in warnings[-1]


def ask_for_an_absent_step(rank):
    rank.save(100, 101)
    with pytest.raises(tc.NotFoundError, match=r"no step 7\. It has 100, and 101 on the nodes"):
        rank.manager.restore(7)


def test_the_error_for_an_absent_step_names_those_on_the_nodes(tmp_path):
    run_job(tmp_path, "ab", ask_for_an_absent_step)
