"""Ranks and their store: busy, frozen, missing, or shared with another group."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import torchcairn as tc
from ranks import CONTEXT, new_store, run_ranks


def save_beside_a_waiting_store(rank, path, how):
    store = dist.group.WORLD.get_group_store()
    handle = tc.save_async(path, {"own": tc.PerRank(torch.ones(5_000_000))}, timeout=20)
    if rank == 0:
        handle.wait()
    if how == "new_group":
        dist.new_group([0, 1])
    elif rank == 0:
        store.set("go", "1")
    else:
        store.wait(["go"])
    handle.wait()


@pytest.mark.parametrize("how", ["new_group", "wait"])
def test_a_background_save_ends_while_the_training_thread_waits_in_the_store(path, how):
    run_ranks(2, save_beside_a_waiting_store, path, how)
    tc.verify(path)


def host_store(pipe):
    store = new_store()
    pipe.send(store.port)
    pipe.recv()


def save_while_frozen(rank, path, host, port):
    group = tc.store_group(dist.TCPStore("127.0.0.1", port), rank, 2)
    tc.save(path, 1, group=group)
    unused = tc.store_group(dist.TCPStore("127.0.0.1", port), rank, 2)
    dist.barrier()
    if rank == 0:
        os.kill(host, signal.SIGSTOP)
    dist.barrier()
    for each in (group, unused):
        with pytest.raises(tc.GroupError, match=r"store.*frozen.*not answered for 1 s"):
            tc.save(path, 2, group=each, timeout=1)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            tc.save(path, 2, group=each)
    dist.barrier()
    os.kill(host, signal.SIGCONT)
    assert tc.load(path) == 1
    dist.barrier()
    tc.save(path, 3, group=group)


def test_the_timeout_and_ctrl_c_hold_while_the_stores_host_is_frozen(path):
    ours, theirs = CONTEXT.Pipe()
    host = CONTEXT.Process(target=host_store, args=(theirs,))
    host.start()
    try:
        run_ranks(2, save_while_frozen, path, host.pid, ours.recv())
    finally:
        host.kill()
        host.join()
    assert tc.load(path) == 3


def die_while_writing(rank, path):
    def die():
        while not list(path.glob("*-1-0.safetensors")):
            time.sleep(0.0005)
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == 1:
        threading.Thread(target=die).start()
    with pytest.raises(tc.GroupError, match=r"rank 1 did not finish.*no sign of life for 30 s"):
        tc.save(path, {"x": tc.PerRank(torch.ones(1 + rank * 64 * 2**20))})


def test_a_rank_that_dies_is_named_long_before_the_timeout(path):
    run_ranks(2, die_while_writing, path, dying=[1])


def prune_a_long_run(rank, path):
    if rank == 0:
        with tc.Manager(path, {}, local=True) as manager:
            for step in range(300):
                manager.save(step)
    dist.barrier()
    manager = tc.Manager(path, {}, keep_last=1, background=False)
    return manager.save(1000), manager.steps()


def test_all_ranks_see_a_run_pruned(path):
    store = new_store()
    assert run_ranks(3, prune_a_long_run, path, store=store) == [(True, [1000])] * 3
    assert not [key for key in store.list_keys() if "torchcairn" in key]


def meet_a_rival(rank, path):
    manager = tc.Manager(path, {})
    if rank == 0:
        tc.save(path / "5", {}, local=True)
    manager.save(1)
    with pytest.raises(tc.ConflictError, match="step 5"):
        manager.close()


def test_a_conflict_is_raised_on_all_ranks(path):
    run_ranks(2, meet_a_rival, path)


def save_through_other_stores(rank, folder):
    class Empty(dist.Store):
        """What the MPI backend gives its groups."""

    with pytest.raises(tc.UnsupportedError, match=r"MPI.*store_group"):
        tc.save(folder / "x", 1, group=tc.store_group(empty := Empty(), rank, 2))
    del empty
    store = dist.FileStore(str(folder / "store"), 2)
    state = {"same": torch.arange(9.0), "own": tc.PerRank(rank)}
    manager = tc.Manager(
        folder / "run", state, group=tc.store_group(store, rank, 2), every_seconds=0
    )
    with manager:
        manager.save(1)
        state["same"].zero_()
        assert manager.restore(broadcast=True) == 1
    assert state["same"].tolist() == list(range(9))


def test_a_group_without_a_store_is_told_how_to_get_one(tmp_path):
    run_ranks(2, save_through_other_stores, tmp_path)
    assert tc.load(tmp_path / "run" / "1")["own"] == {0: 0, 1: 1}
    with pytest.raises(tc.InvalidArgumentError, match="rank 2 of 2"):
        tc.store_group(dist.HashStore(), 2, 2)


def save_in_siblings(rank, folder):
    """The pairs share their keys, as split_group() has it in PyTorch 2.9."""
    pair, _ = dist.new_subgroups(2)
    backend = pair._get_backend(torch.device("cpu"))
    sibling = tc.store_group(dist.group.WORLD.get_group_store(), rank % 2, 2)
    sibling.process_group._register_backend(
        torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend
    )
    sibling.process_group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    for _ in range(20):
        dist.barrier()
        tc.save(folder / str(rank // 2), tc.PerRank(rank), group=sibling, timeout=20)


def test_sibling_groups_with_one_name_keep_apart(tmp_path):
    run_ranks(4, save_in_siblings, tmp_path)
    assert tc.load(tmp_path / "1") == {0: 2, 1: 3}


def save_alone_then_together(rank, folder):
    handle = tc.save_async(folder / f"own{rank}", torch.ones(1 + rank * 30_000_000), local=True)
    tc.save(folder / "all", 1)
    return handle.done()


def test_saves_commit_in_call_order_whatever_their_groups(tmp_path):
    assert run_ranks(2, save_alone_then_together, tmp_path) == [True, True]


def save_a_bad_metric(rank, path):
    with (
        tc.Manager(path, {}) as manager,
        pytest.raises(tc.InvalidArgumentError, match=r"rank 1.*metrics"),
    ):
        manager.save(1, {"loss": "high" if rank == 1 else 0.5})


def test_one_ranks_bad_metric_is_raised_on_all(path):
    run_ranks(2, save_a_bad_metric, path)


def save_assets_by_rank(rank, path):
    tc.save(path, {}, assets={"config.json": {"rank": rank}})
    assert tc.load_asset(path, "config.json") == {"rank": 0}
    with pytest.raises(tc.InvalidArgumentError, match=r"rank 1 has the asset '1\.json'"):
        tc.save(path, {}, assets={f"{rank}.json": rank})


def test_an_asset_that_rank_0_lacks_is_refused(path):
    run_ranks(2, save_assets_by_rank, path)
