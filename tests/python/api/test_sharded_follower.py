"""Followers that each serve a part of a model, and steps that are named."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchcairn as tc
from drifting import DriftingRun, bytes_read, drift, new_model
from helpers import data_files, flip_data_bit
from ranks import run_ranks

ROWS, COLUMNS = 2048, 300


def weight_at(step):
    return torch.arange(ROWS * COLUMNS, dtype=torch.float32).view(ROWS, COLUMNS) + step


def save_step(run, step, damaged_row=None):
    with tc.Manager(run, {"weight": weight_at(step)}, local=True) as manager:
        manager.save(step)
    if damaged_row is not None:
        (file,) = data_files(run / str(step))
        contents = bytearray(file.read_bytes())
        contents[contents.index(weight_at(step)[damaged_row].numpy().tobytes())] ^= 1
        file.write_bytes(contents)


def rows_of(rank, ranks=2):
    rows = slice(rank * ROWS // ranks, (rank + 1) * ROWS // ranks)
    local = torch.zeros(ROWS, COLUMNS)[rows].clone()
    return {"weight": tc.Sharded(local, (ROWS, COLUMNS), [(rows,)])}


class Ranks:
    """Followers in one process, each of which is called on a thread of its own."""

    def __init__(self, run, make=rows_of, size=2, **options):
        store, self.pool = dist.HashStore(), ThreadPoolExecutor(size)
        self.followers = list(
            self.pool.map(
                lambda rank: tc.Follower(
                    run, lambda: make(rank), group=tc.store_group(store, rank, size), **options
                ),
                range(size),
            )
        )

    def each(self, work):
        futures = [self.pool.submit(work, it) for it in self.followers]
        return [it.exception() or it.result() for it in futures]

    def refresh(self, step=None):
        return self.each(lambda it: it.refresh(step))

    def step(self):
        parts, steps = [], set()
        for follower in self.followers:
            with follower.lease() as (model, step):
                parts.append(model["weight"].local.clone())
                steps.add(step)
        assert steps == {step}
        assert torch.equal(torch.cat(parts), weight_at(step))
        return step


def test_a_step_that_one_rank_cannot_read_is_served_by_none(tmp_path):
    save_step(tmp_path, 1)
    save_step(tmp_path, 2, damaged_row=-1)
    ranks = Ranks(tmp_path, poll_seconds=None)
    assert ranks.step() == 1
    save_step(tmp_path, 3)
    save_step(tmp_path, 4, damaged_row=0)
    save_step(tmp_path, 5, damaged_row=-1)
    assert ranks.refresh() == [True, True]
    assert ranks.step() == 3
    assert ranks.refresh() == [False, False]
    assert all(isinstance(it.last_error, tc.CorruptionError) for it in ranks.followers)
    for error in ranks.refresh(5):
        assert isinstance(error, tc.CorruptionError)
        assert "on rank 1" in str(error)
    assert [type(it) for it in ranks.refresh(9)] == [tc.NotFoundError] * 2
    assert ranks.step() == 3
    assert ranks.refresh(1) == [True, True]
    assert ranks.refresh(1) == [False, False]
    assert ranks.step() == 1
    save_step(tmp_path, 6)
    assert ranks.each(lambda it: it.wait(6)) == [True, True]
    assert ranks.each(lambda it: it.wait(7, 0.2 * it.step / 6)) == [False, False]
    assert [it.last_error for it in ranks.followers] == [None, None]


def test_no_rank_starts_if_one_can_read_no_step(tmp_path):
    save_step(tmp_path, 1, damaged_row=-1)
    with pytest.raises(tc.CorruptionError, match=r"no step of .* can be served.*on rank 1"):
        Ranks(tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_read_in_the_background_switch_together(tmp_path, seed):
    choices = random.Random(seed)
    save_step(tmp_path, 0)
    ranks = Ranks(tmp_path, lambda rank: rows_of(rank, 3), 3, poll_seconds=0.002)
    sound = [0]
    for step in range(1, 21):
        row = choices.choice([None, None, 0, -1]) if step < 20 else None
        save_step(tmp_path / ".draft", step, row)
        (tmp_path / ".draft" / str(step)).rename(tmp_path / str(step))
        sound += [step] * (row is None)
        before = ranks.step()
        time.sleep(choices.random() / 100)
        assert ranks.step() == before
        switched = ranks.refresh()
        assert switched == [ranks.step() > before] * 3
        assert ranks.step() in sound
    assert ranks.each(lambda it: it.wait(20)) == [True] * 3
    ranks.each(tc.Follower.close)


def test_stages_of_a_pipeline_share_out_the_keys(tmp_path):
    def save(step, names):
        with tc.Manager(tmp_path, {it: torch.full([2], step) for it in names}) as manager:
            manager.save(step)

    save(1, "ab")
    ranks = Ranks(tmp_path, lambda rank: {"ab"[rank]: torch.tensor([0, 0])}, poll_seconds=None)
    save(2, "abc")
    assert ranks.refresh() == [False, False]
    assert all("no rank uses c" in str(it.last_error) for it in ranks.followers)
    save(3, "ab")
    assert ranks.refresh() == [True, True]


def test_ranks_that_name_different_steps_are_refused(tmp_path):
    for step in (1, 2, 3):
        save_step(tmp_path, step)
    ranks = Ranks(tmp_path, poll_seconds=None)
    errors = ranks.each(lambda it: it.refresh(1 + ranks.followers.index(it)))
    assert [type(it) for it in errors] == [tc.GroupError] * 2
    assert ranks.step() == 3
    assert ranks.refresh(2) == [True, True]


def test_shards_without_a_group_are_refused(tmp_path):
    with pytest.raises(tc.InvalidArgumentError, match=r"'weight' is sharded.*group"):
        tc.Follower(tmp_path, lambda: rows_of(0))


def test_a_named_step_stays_until_the_next_refresh(tmp_path):
    for step in (1, 2):
        save_step(tmp_path, step)
    with tc.Follower(tmp_path, lambda: {"weight": weight_at(0)}, poll_seconds=0.001) as follower:
        assert follower.refresh(1)
        save_step(tmp_path, 3)
        time.sleep(0.1)
        with follower.lease() as (model, step):
            assert step == 1
            assert torch.equal(model["weight"], weight_at(1))
        flip_data_bit(tmp_path / "2")
        with pytest.raises(tc.CorruptionError, match="cannot be served"):
            follower.refresh(2)
        assert follower.wait(3)


@pytest.mark.parametrize("axis", [0, 1])
def test_shards_follow_by_the_deltas_alone(tmp_path, axis):
    state = {"weight": torch.randn(3001, 1001).bfloat16()}
    boxes = [(slice(None),) * axis + (it,) for it in (slice(700), slice(700, None))]

    def make(rank):
        local = torch.zeros(3001, 1001)[boxes[rank]].clone()
        return {"weight": tc.Sharded(local, (3001, 1001), [boxes[rank]])}

    with tc.Manager(tmp_path, state, deltas=True, background=False) as manager:
        ranks = Ranks(tmp_path, make, poll_seconds=None, cast=True)
        for step in range(1, 10):
            drift(state.values(), step, 0.001)
            manager.save(step)
            if step == 6:
                continue
            read = bytes_read(ranks.refresh)
            assert step < 4 or read < 0.05 * state["weight"].nbytes
            for follower, box in zip(ranks.followers, boxes, strict=True):
                with follower.lease() as (model, served):
                    assert served == step
                    assert torch.equal(model["weight"].local, state["weight"][box].float())


def test_a_damaged_delta_spoils_no_later_step(tmp_path):
    run = DriftingRun(tmp_path / "run", nn.Linear(1024, 1024, bias=False)).save(1, 2, 3)

    def make(rank):
        box = (slice(rank * 512, rank * 512 + 512),)
        return {"weight": tc.Sharded(torch.zeros(512, 1024), (1024, 1024), [box])}

    ranks = Ranks(tmp_path / "run", make, poll_seconds=None)
    run.save(4, 5)
    shutil.copytree(tmp_path / "run" / "5", tmp_path / "sound")
    flip_data_bit(tmp_path / "run" / "5")
    assert [type(it) for it in ranks.refresh(5)] == [tc.CorruptionError] * 2
    shutil.copytree(tmp_path / "sound", tmp_path / "run" / "5", dirs_exist_ok=True)
    for step in (4, 5, 3):
        assert ranks.refresh(step) == [True, True]
        for rank, follower in enumerate(ranks.followers):
            with follower.lease() as (model, _):
                assert torch.equal(model["weight"].local, run.saved[step]["weight"].chunk(2)[rank])


def serve_in_parallel(rank, run, way):
    mesh = init_device_mesh("cpu", (2,))

    def make():
        model = new_model(1).float()
        if way == "fsdp":
            return fully_shard(model, mesh=mesh)
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})

    trained, sample, expected = new_model().float(), torch.ones(2, 256), {}
    manager = tc.Manager(run, {"model": trained}, deltas=True, local=True, read_only=rank > 0)
    with manager, tc.Follower(run, make, group=dist.group.WORLD, poll_seconds=0.003) as follower:
        for step in range(1, 31):
            trained[0].weight.data[step] += 1
            trained[1].weight.data[:, -step] += 1
            expected[step] = trained(sample).detach()
            if rank == 0:
                manager.save(step)
            follower.wait(step) if step % 10 == 1 else follower.refresh()
            torch.testing.assert_close(follower(sample), expected[follower.step], atol=1e-3, rtol=0)
        assert follower.wait(30)


@pytest.mark.parametrize("way", ["tensors", "fsdp"])
def test_every_forward_pass_has_one_step(tmp_path, way):
    run_ranks(2, serve_in_parallel, tmp_path, way)
