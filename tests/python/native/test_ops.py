"""The public ops and classes, called eagerly."""

import copy

import pytest
import torch

import torchcairn as tc
from helpers import LIBRARY, assert_same, flip_data_bit, run_python, small_model

ops, classes = torch.ops.torchcairn, torch.classes.torchcairn


def test_tensors_come_back_in_the_order_asked_for(path):
    tensors = {
        "a.b": torch.randn(3, 4).t(),
        "ключ": torch.tensor(7),
        "empty": torch.empty(0, 2, dtype=torch.bfloat16),
        "weight": torch.nn.Parameter(torch.randn(2)),
    }
    ops.save_tensors(str(path), list(tensors), list(tensors.values()))

    keys = ["weight", "empty", "a.b", "ключ", "a.b"]
    assert_same(ops.load_tensors(str(path), keys), [tensors[key] for key in keys])
    assert ops.tensor_keys(str(path)) == sorted(tensors)
    assert_same(tc.load(path), tensors)


def test_ops_read_a_part_of_what_save_wrote(path):
    model, other = small_model(0), small_model(1)
    tc.save(path, {"model": model, "epoch": 3})
    version = other[0].weight._version

    ops.restore_tensors(str(path), ["model.0.weight"], [other[0].weight])

    assert_same(other[0].weight, model[0].weight)
    assert other[0].weight._version > version
    assert not torch.equal(other[0].bias, model[0].bias)


def test_a_key_does_not_bring_in_the_keys_below_it(path):
    ops.save_tensors(str(path), ["a", "a.b"], [torch.ones(2), torch.ones(3)])
    target = torch.zeros(2)
    ops.restore_tensors(str(path), ["a"], [target])
    assert_same(target, torch.ones(2))


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view, torch.t, lambda x: x[:, ::2]])
def test_a_restore_fills_views_and_not_copies_of_them(path, view):
    saved = view(torch.randn(4, 4, dtype=torch.complex64))
    target = view(torch.zeros(4, 4, dtype=torch.complex64))
    ops.save_tensors(str(path), ["x"], [saved])
    ops.restore_tensors(str(path), ["x"], [target])
    assert_same(target, saved)


def test_every_mismatch_is_listed_and_nothing_changes(path):
    ops.save_tensors(str(path), ["fits", "shape", "dtype"], [torch.ones(2) for _ in range(3)])
    keys = ["fits", "shape", "dtype", "absent"]
    targets = [torch.zeros(2), torch.zeros(3), torch.zeros(2).double(), torch.zeros(2)]

    with pytest.raises(RuntimeError, match="MismatchError") as error:
        ops.restore_tensors(str(path), keys, targets)

    assert all(key in str(error.value) for key in keys[1:])
    assert not any(target.any() for target in targets)
    ops.restore_tensors(str(path), ["dtype"], [targets[2]], cast=True)
    assert_same(targets[2], torch.ones(2).double())


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        (["a", "b"], [torch.ones(1)], "InvalidArgumentError: there are 2 keys but 1 tensors"),
        (["a", "a"], [torch.ones(1), torch.zeros(1)], "InvalidArgumentError.*'a'"),
        (["a"], [torch.ones(2).to_sparse()], "UnsupportedError.*'a'.*sparse"),
        (["a", "m"], [torch.ones(1), torch.ones(1, device="meta")], "'m'.*meta"),
    ],
)
def test_bad_arguments_leave_the_old_checkpoint(path, keys, tensors, message):
    ops.save_tensors(str(path), ["old"], [torch.ones(1)])
    with pytest.raises(RuntimeError, match=message):
        ops.save_tensors(str(path), keys, tensors)
    assert ops.tensor_keys(str(path)) == ["old"]


def test_errors_carry_their_kind(path):
    with pytest.raises(RuntimeError, match="NotFoundError"):
        ops.load_tensors(str(path), ["a"])
    ops.save_tensors(str(path), ["a"], [torch.ones(4)])
    with pytest.raises(RuntimeError, match=r"NotFoundError.*'b'"):
        ops.load_tensors(str(path), ["a", "b"])
    with pytest.raises(RuntimeError, match=r"InvalidArgumentError.*process group named 'g'"):
        ops.save_tensors(str(path), ["a"], [torch.ones(4)], "g")
    flip_data_bit(path)
    with pytest.raises(RuntimeError, match=r"CorruptionError.*'a'"):
        ops.load_tensors(str(path), ["a"])


def test_shards_and_slices_are_cut_from_a_whole_tensor(path):
    whole = torch.arange(30.0).view(5, 6)
    ops.save_tensors(str(path), ["w"], [whole])
    shard, piece = torch.empty(2, 3), torch.empty(2, 2)

    layout = "[Shard(0), Shard(1)] on dp=2,tp=2"
    ops.restore_shards(str(path), ["w"], [shard], [[5, 6]], [layout], 3)
    ops.restore_slices(str(path), ["w"], [piece], [[5, 6]], [[1, 3]])

    assert_same([shard, piece], [whole[3:, 3:], whole[1:3, 3:5]])
    with pytest.raises(RuntimeError, match=r"'w'.*local shard has shape \[2, 3\]"):
        ops.restore_shards(str(path), ["w"], [shard], [[5, 6]], [layout], 0)
    with pytest.raises(RuntimeError, match=r"'w'.*not within"):
        ops.restore_slices(str(path), ["w"], [piece], [[5, 6]], [[4, 3]])
    with pytest.raises(RuntimeError, match="MismatchError"):  # The rest of it is on no rank.
        ops.save_slices(str(path), ["w"], [piece], [[5, 6]], [[1, 3]])


def test_a_shard_without_a_layout_must_be_whole(path):
    with pytest.raises(RuntimeError, match=r"'w'.*whole \[100, 8\]"):
        ops.save_shards(str(path), ["w"], [torch.ones(50, 8)], [[100, 8]], [""], 0)


def test_a_dtensor_is_refused_by_key_with_only_the_library_loaded(path):
    run_python(
        """
        import pytest, torch, torch.distributed as dist
        from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

        torch.ops.load_library(sys.argv[2])
        ops, path = torch.ops.torchcairn, sys.argv[1]
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        spread = distribute_tensor(torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)])
        ops.save_tensors(path, ["w"], [spread.to_local()])
        for op in ops.save_tensors, ops.restore_tensors:
            with pytest.raises(RuntimeError, match="UnsupportedError.*'w'.*DTensor"):
                op(path, ["w"], [spread])
        with pytest.raises(RuntimeError, match="UnsupportedError.*'m'.*meta"):
            ops.save_tensors(path, ["m"], [torch.ones(1, device="meta")])
        assert "torchcairn" not in sys.modules
        """,
        path,
        LIBRARY,
    )


def test_a_manager_checks_its_options_and_keeps_recovery_points(path):
    with pytest.raises(RuntimeError, match="'min' or 'max'"):
        classes.Manager(str(path), mode="best")
    with pytest.raises(RuntimeError, match="keep_last"):
        classes.Manager(str(path), keep_last=-1)

    writer, reader = classes.Manager(str(path)), classes.Manager(str(path), read_only=True)
    assert writer.save_recovery(2, 40, {"w": torch.ones(2)})
    writer.close()
    weight = torch.zeros(2)
    assert (reader.restore({"w": weight}), reader.recovery()) == (1, (2, 40))
    assert weight.all()


def test_asking_a_manager_changes_nothing_on_disk(path):
    classes.Manager(str(path)).close()
    assert not path.exists()

    tc.save(path / "1", {"w": torch.ones(2), "extra": torch.ones(1)})
    marker = path / "1" / f"{'a' * 20}.pending"
    marker.touch()
    manager = classes.Manager(str(path))
    manager.wait()
    assert (manager.latest_step(), manager.steps(), marker.exists()) == (1, [1], True)

    manager.restore({"w": torch.zeros(2), "new": torch.zeros(1)}, strict=False)
    assert manager.status() == (["new"], ["extra"], [])


def test_meshes_and_layouts_describe_shards(path):
    mesh = classes.Mesh(["dp", "tp"], [2, 2])
    layout = classes.Layout(mesh, ["Shard(0)", "Shard(0)"])
    tc.save(path, {"w": torch.arange(5)})

    assert str(layout) == "[Shard(0), Shard(0)] on dp=2,tp=2"
    assert copy.deepcopy(layout) == ops.parse_layout(str(layout))
    assert (mesh.coordinate(2), mesh.coordinate(4)) == ([1, 0], None)
    assert layout.mesh().submesh(["dp"], 1).ranks() == [1, 3]
    assert (layout.local_shape([5], [0, 1]), layout.boxes([5], [0, 1])) == ([1], [([2], [1])])
    shards = [ops.load_shard(str(path), "w", str(layout), rank).tolist() for rank in range(5)]
    assert shards == [[0, 1], [2], [3], [4], []]
    with pytest.raises(RuntimeError, match="not a coordinate"):
        layout.boxes([5], [2, 0])
    with pytest.raises(RuntimeError, match="InvalidArgumentError"):
        classes.Layout(mesh, ["Shard(0)"])
