"""Steps that are stored as their differences, and files that steps on the nodes share."""

import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import command
import torchcairn as tc
from drifting import DriftingRun, bytes_read, drift, new_model, size_of
from helpers import DTYPES, assert_same, data_files, flip_data_bit
from ranks import run_ranks

WEIGHTS = sum(it.nbytes for it in new_model().parameters())


def bases(run):
    return {it["step"]: it["base"] and int(it["base"]) for it in command.report("ls", run)["steps"]}


def assert_all_read(run, saved):
    assert bases(run)
    for step in bases(run):
        assert_same(dict(tc.load(run, step=step)["model"]), saved[step])


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize(
    "options", [{}, {"background": False}, {"overlap": True}, {"memory_budget": 1 << 20}]
)
def test_a_step_takes_little_more_than_what_has_changed(run, options):
    trainer = DriftingRun(run, **options).save(1, 2, 3, 4)
    assert bases(run) == {1: None, 2: None, 3: 2, 4: 3}
    assert size_of(run / "4") < 0.01 * WEIGHTS
    assert_all_read(run, trainer.saved)
    features = [(run / step / "manifest.pb").read_bytes()[17] for step in "1234"]
    assert features == [0, 0, 1, 1]
    assert "delta from 3, 0.99" in command.lines("ls", run)[4]
    assert "delta from 3" in command.run("show", run).stdout


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_lossless(run, dtype):
    bits = torch.randint(2 if dtype == torch.bool else 256, [3 << 19], dtype=torch.uint8)
    state = {"all": bits.view(dtype), "one": bits[:16].clone().view(dtype)[0]}
    with tc.Manager(run, state, deltas=True) as manager:
        for step in range(1, 5):
            drift([bits], step)
            manager.save(step)
    assert bases(run)[4] == 3
    assert_same(tc.load(run), state)


def test_large_cast_and_strided_tensors_are_read_in_any_part(run):
    state = {"tiled": torch.randn(8200, 2001), "turned": torch.randn(1001, 7, 301).permute(2, 0, 1)}
    with tc.Manager(run, state, deltas=True, store_as={"tiled": torch.bfloat16}) as manager:
        for step in range(1, 5):
            state["tiled"].add_(torch.randn(8200, 1) * 1e-5)
            state["turned"][step::9, ::11] *= 2
            manager.save(step)
    assert bases(run)[4] == 3
    expected = state | {"tiled": state["tiled"].bfloat16().float()}
    for budget in (1 << 20, None):
        assert_same(tc.load(run, memory_budget=budget), expected)
    with tc.open(run) as reader:
        assert_same(reader["tiled"][4000:4700, 450:1100], expected["tiled"][4000:4700, 450:1100])
        assert_same(reader["turned"][:, 5], expected["turned"][:, 5])


def test_every_reader_takes_a_delta(run, tmp_path):
    trainer = DriftingRun(run).save(1, 2, 3, 4)
    expected = trainer.saved[4]
    (tmp_path / "link").symlink_to(run / "4")
    for place in (run, tmp_path / "link"):
        live = new_model(seed=1)
        tc.restore(place, {"model": live})
        assert_same(live.state_dict(), expected)
    bias = torch.ops.torchcairn.load_tensors(str(run / "4"), ["model.0.bias"])[0]
    assert_same(bias, expected["0.bias"])
    tc.export(run, tmp_path / "out")
    assert_same(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), expected)
    tc.convert(run / "4", tmp_path / "whole", to="torchcairn")
    command.run("diff", run / "4", tmp_path / "whole")
    command.run("diff", run / "4", run / "3", code=command.DIFFERENT)
    command.run("verify", run)


def test_what_has_changed_too_much_is_stored_whole(run):
    trainer = DriftingRun(run).save(1, 2, 3)
    trainer.model[0].bias.data.normal_()
    trainer.save(4)
    assert bases(run)[4] == 3
    for parameter in trainer.model.parameters():
        parameter.data.normal_()
    trainer.save(5, 6)
    assert (bases(run)[5], bases(run)[6]) == (None, 5)
    assert size_of(run / "5") <= 1.01 * size_of(run / "1")
    assert_all_read(run, trainer.saved)


@pytest.mark.parametrize(("share", "longest"), [(0.001, 32), (0.2, 8)])
def test_a_chain_is_short_and_a_reader_reads_little_more_than_the_weights(run, share, longest):
    trainer = DriftingRun(run).save(*range(1, 40), share=share)
    anchors = [step for step, base in bases(run).items() if base is None]
    assert 2 < anchors[2] - anchors[1] <= longest + 1
    assert bytes_read(lambda: tc.load(run, step=anchors[2] - 1)) <= 1.5 * WEIGHTS
    assert_all_read(run, trainer.saved)


def test_retention_keeps_what_is_needed_and_a_second_anchor(run):
    trainer = DriftingRun(run, keep_last=2, keep_period=5).save(*range(1, 15))
    assert bases(run) == {5: None, 10: None, 11: 10, 12: 11, 13: 12, 14: 13}
    trainer.save(15, 16)
    assert bases(run) == {5: None, 10: None, 15: None, 16: 15}
    assert_all_read(run, trainer.saved)


@pytest.mark.filterwarnings("ignore:.*falling back")
def test_no_flipped_bit_costs_all_the_steps_or_gives_a_wrong_weight(run):
    trainer = DriftingRun(run, keep_last=1).save(1, 2, 3, 4)
    for file in sorted(run.glob("*/*")):
        sound = file.read_bytes()
        for place in (len(sound) // 3, len(sound) - 30):
            file.write_bytes(sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :])
            live = new_model(seed=1)
            step = tc.Manager(run, {"model": live}, read_only=True).restore()
            assert_same(live.state_dict(), trainer.saved[step])
            command.run("verify", run, code=command.DAMAGED)
        file.write_bytes(sound)


def flip_unnoticed(step):
    times = data_files(step)[0].stat()
    os.utime(flip_data_bit(step), ns=(times.st_atime_ns, times.st_mtime_ns))


HARMS = {
    "flipped": flip_unnoticed,
    "file gone": lambda step: data_files(step)[0].unlink(),
    "manifest gone": lambda step: (step / "manifest.pb").unlink(),
    "gone": shutil.rmtree,
}


@pytest.mark.parametrize("base", ["2", "3"])
@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_base_is_named_and_the_next_step_is_whole(run, harm, base):
    trainer = DriftingRun(run).save(1, 2, 3, 4)
    HARMS[harm](run / base)
    with pytest.raises(tc.CorruptionError, match=f"{run / base}[/']"):
        tc.load(run / "4")
    trainer.save(5, 6)
    assert (bases(run)[5], bases(run)[6]) == (None, 5)
    assert_same(dict(tc.load(run)["model"]), trainer.saved[6])


def test_a_damaged_anchor_is_not_one_of_the_two_that_stay(run):
    trainer = DriftingRun(run, keep_last=1).save(1, 2, 3)
    flip_unnoticed(run / "2")
    trainer.save(4, 5)
    assert bases(run) == {1: None, 4: None, 5: 4}


def test_a_replaced_base_is_named(run):
    DriftingRun(run).save(1, 2, 3)
    shutil.rmtree(run / "2")
    tc.save(run / "2", {"model": new_model(seed=1)})
    with pytest.raises(tc.CorruptionError, match="/2', which has been replaced"):
        tc.load(run / "3")


def test_a_restart_a_rollback_a_failure_and_a_new_shape_begin_a_new_chain(run):
    DriftingRun(run).save(1, 2, 3, 4, 5).manager.close()
    trainer = DriftingRun(run)
    trainer.manager.restore()
    trainer.save(6, 7)
    assert (bases(run)[6], bases(run)[7]) == (None, 6)
    trainer.manager.restore(2)
    trainer.save(3)
    assert bases(run) == {1: None, 2: None, 3: None, 6: None, 7: 6}

    (run / "4").mkdir(exist_ok=True)
    (run / "4/notes").touch()
    with pytest.raises(tc.AlreadyExistsError):
        trainer.save(4)
    trainer.save(8, 9)
    trainer.model[1].bias = torch.nn.Parameter(torch.ones(3))
    trainer.save(10)
    trainer.manager.save_recovery(11, 5)
    trainer.save(11)
    assert [bases(run)[step] for step in (8, 9, 11)] == [None, 8, 10]
    assert size_of(run / "10") > WEIGHTS
    assert_same(dict(tc.load(run)["model"]), trainer.saved[11])


def test_a_delta_knows_that_it_has_diverged(run):
    trainer = DriftingRun(run).save(1, 2, 3)
    trainer.model[0].weight.data[3, 3] = torch.nan
    trainer.save(4, 5)
    assert bases(run)[5] == 4
    assert trainer.manager.last_finite_step() == 3


def test_a_follower_reads_large_deltas_across_anchors_too(run):
    trainer = DriftingRun(run).save(1)
    follower = tc.Follower(run, new_model(seed=1), poll_seconds=None)
    for step in range(2, 7):
        for parameter in trainer.model.parameters():
            shape = parameter.shape
            steps = torch.randint(1, 2000, shape) * (torch.rand(shape) < 0.28)
            parameter.data.view(torch.int16).sub_(steps * (-1) ** step)
        trainer.save(step)
        assert 0.25 * WEIGHTS < bytes_read(follower.refresh) < 0.45 * WEIGHTS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_follower_reads_only_the_deltas_also_across_anchors(run, dtype):
    trainer = DriftingRun(run, keep_period=4, keep_last=4).save(1)
    follower = tc.Follower(run, new_model(seed=1).to(dtype), poll_seconds=None, cast=True)
    for steps in ([2], [3], [4], [5], [6, 7], [8, 9, 10]):
        trainer.save(*steps)
        assert bytes_read(follower.refresh) < 0.1 * WEIGHTS * len(steps)
        with follower.lease() as (model, step):
            expected = {key: it.to(dtype) for key, it in trainer.saved[steps[-1]].items()}
            assert step == steps[-1]
            assert_same(dict(model.state_dict()), expected)


def test_a_follower_whose_weights_were_changed_reads_the_whole_chain(run):
    trainer = DriftingRun(run).save(1, 2, 3)
    follower = tc.Follower(run, new_model(), poll_seconds=None)
    with follower.lease() as (model, _):
        model[0].weight.data[0, 0] = 7
    trainer.save(4)
    assert follower.refresh()
    with follower.lease() as (model, _):
        assert_same(model.state_dict(), trainer.saved[4])


def test_a_copy_keeps_deltas_beside_their_bases_and_makes_the_others_whole(run, tmp_path):
    trainer = DriftingRun(run).save(1, 2, 3, 4)
    tc.copy(run, tmp_path / "all")
    trainer.save(5)
    assert len(tc.copy(run, tmp_path / "all").copied) == 1
    assert bases(tmp_path / "all") == bases(run)
    tc.copy(run, tmp_path / "some", step=[2, 4, 5])
    assert bases(tmp_path / "some") == {2: None, 4: None, 5: 4}
    tc.copy(run / "5", tmp_path / "one")
    shutil.rmtree(run)
    assert_same(dict(tc.load(tmp_path / "one")["model"]), trainer.saved[5])
    for copied in ("all", "some"):
        assert_all_read(tmp_path / copied, trainer.saved)
        command.run("verify", tmp_path / copied)


@pytest.mark.parametrize("harm", HARMS)
def test_a_copy_does_not_rest_on_a_harmed_base(run, tmp_path, harm):
    trainer = DriftingRun(run).save(1, 2, 3)
    tc.copy(run, tmp_path / "copy")
    HARMS[harm](tmp_path / "copy/2")
    trainer.save(4)
    assert tc.copy(run, tmp_path / "copy", step=4).bytes == WEIGHTS
    assert_same(dict(tc.load(tmp_path / "copy")["model"]), trainer.saved[4])


def test_a_copy_that_has_followed_a_rollback_is_sound(run, tmp_path):
    trainer = DriftingRun(run).save(1, 2, 3, 4, 5)
    tc.copy(run, tmp_path / "copy")
    trainer.manager.restore(3)
    trainer.save(4)
    tc.copy(run, tmp_path / "copy")
    assert "a base is gone" in command.lines("ls", tmp_path / "copy")[5]
    command.run("verify", tmp_path / "copy")
    tc.copy(tmp_path / "copy", tmp_path / "further")
    assert bases(tmp_path / "further") == bases(run)


def test_a_trim_leaves_chains_alone(run):
    trainer = DriftingRun(run, keep_period=2, keep_last=9).save(1, 2, 4, 5, 6)
    for step in (4, 5):
        with pytest.raises(tc.InvalidArgumentError, match="a delta or the base of one"):
            tc.trim(run, exclude="model.0", step=step)
    assert [Path(it).name for it in tc.trim(run, exclude="model.0")] == ["1", "2"]
    assert_same(dict(tc.load(run, step=5)["model"]), trainer.saved[5])
    command.run("verify", run)


def test_a_scripted_manager_has_the_option(run):
    weights = torch.randn(100_000)
    manager = torch.classes.torchcairn.Manager(str(run), deltas=True)
    for step in (1, 2, 3):
        drift([weights], step)
        manager.save(step, {"weights": weights})
    manager.close()
    assert bases(run)[3] == 2
    assert_same(tc.load(run), {"weights": weights})


def sharded_model():
    return fully_shard(new_model(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def train_sharded(rank, run, steps, options):
    """Returns the restored weights and the last ones."""
    model = sharded_model()
    if "node_directory" in options:
        options = options | {"node_directory": options["node_directory"] / str(rank)}

    def gathered():
        return {key: it.full_tensor() for key, it in model.state_dict().items()}

    with tc.Manager(run, {"model": model}, deltas=True, **options) as manager:
        manager.restore()
        restored = gathered()
        for step in steps:
            drift([it.to_local() for it in model.parameters()], 10 * step + rank)
            manager.save(step)
    return restored, gathered()


@pytest.mark.parametrize("has_nodes", [False, True])
def test_ranks_encode_their_shards_for_any_mesh(run, tmp_path, has_nodes):
    options = {"node_directory": tmp_path / "nodes"} if has_nodes else {}
    _, saved = run_ranks(2, train_sharded, run, [1, 2, 3, 4], options)[0]
    assert {file.name.split("-")[1] for file in data_files(run / "4")} == {"0", "1"}
    assert size_of(run / "4") < 0.02 * WEIGHTS
    assert_same(dict(tc.load(run)["model"]), saved)
    shutil.rmtree(tmp_path / "nodes", ignore_errors=True)
    restored, saved = run_ranks(3, train_sharded, run, [5, 6], options)[0]
    assert_same(restored, dict(tc.load(run, step=4)["model"]))
    assert bases(run) == {1: None, 2: None, 3: 2, 4: 3, 5: None, 6: 5}
    assert_same(dict(tc.load(run)["model"]), saved)


def test_a_step_that_is_persisted_without_its_base_is_whole(run, tmp_path):
    trainer = DriftingRun(run, node_directory=tmp_path / "node", persist_every=2).save(*range(1, 7))
    assert bases(run) == {1: None, 2: None, 4: None, 6: None}
    assert_all_read(run, trainer.saved)


def files_of_steps(rank, folder):
    model = new_model().requires_grad_(False)
    model[1].bias.requires_grad_(True)
    node = folder / f"node{rank}"
    with tc.Manager(folder / "run", {"model": model}, node_directory=node, reuse=True) as manager:
        seen = []
        for step in (1, 2):
            model[1].bias.data += 1
            manager.save(step)
            manager.wait()
            dist.barrier()
            (newest,) = node.glob(f"run-*/{step}.*")
            seen.append({it.stat().st_ino: it.stat().st_size for it in data_files(newest)})
            dist.barrier()
    return seen


def test_unchanged_files_are_neither_written_nor_sent_nor_persisted_again(tmp_path):
    for first, second in run_ranks(2, files_of_steps, tmp_path):
        assert (
            sum(size for inode, size in second.items() if first.get(inode) == size) > 0.99 * WEIGHTS
        )
    shared = [it for it in data_files(tmp_path / "run/2") if it.stat().st_nlink == 2]
    assert sum(it.stat().st_size for it in shared) > 0.99 * WEIGHTS
    shutil.rmtree(tmp_path / "run/1")
    command.run("verify", tmp_path / "run")


def test_a_step_that_others_rest_on_is_neither_removed_nor_replaced(run):
    model = DriftingRun(run).save(1, 2, 3, 4).model
    assert bases(run)[4] == 3
    for destroy in (tc.remove, lambda step: tc.save(step, {"model": model})):
        with pytest.raises(tc.InvalidArgumentError, match="4' is stored as its difference"):
            destroy(run / "3")
    assert_same(dict(tc.load(run)["model"]), dict(model.state_dict()))
    tc.remove(run / "4")
    tc.remove(run / "3")
    assert list(bases(run)) == [1, 2]
