"""TensorFlow reads what torchcairn writes, and the other way round, in a process of its own."""

import os
import subprocess
import textwrap

import numpy as np
import torch

import torchcairn as tc
from helpers import assert_same, small_model, tensor_bytes

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    "float8_e5m2",
    "float8_e4m3fn",
]


def in_tensorflow(code, directory):
    source = "import numpy as np, tensorflow as tf\n" + textwrap.dedent(code)
    result = subprocess.run(
        [os.environ["TENSORFLOW_PYTHON"], "-c", source],
        cwd=directory,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr


def test_tensorflow_consumes_an_export(tmp_path):
    model = small_model()
    tensors = {name: torch.tensor([[0, 1, 2]]).to(getattr(torch, name)) for name in DTYPES}
    tensors["empty"] = torch.zeros(0, 2)
    many = [torch.tensor(i) for i in range(6000)]  # More than one block of the index.
    values = {"epoch": 3, "lr": 0.5, "done": True, "name": "résumé"}
    state = {"model": model, "tied": model[0].weight, "a/b": tensors, "many": many, **values}
    tc.save(tmp_path / "ours", state)
    report = tc.convert(tmp_path / "ours", tmp_path / "tf/ckpt", "tf", shard_size=20_000)
    assert report.left_out == {}
    assert len(list(tmp_path.glob("tf/ckpt.data-*"))) > 1

    code = f"""
        def zeros(shape=(), dtype="float32"):
            return tf.Variable(np.zeros(shape, tf.as_dtype(dtype).as_numpy_dtype))
        def linear(inputs, outputs):
            return tf.train.Checkpoint(weight=zeros((outputs, inputs)), bias=zeros(outputs))
        norm = {{name: zeros(8) for name in ("weight", "bias", "running_mean", "running_var")}}
        norm["num_batches_tracked"] = zeros(dtype="int64")
        model = {{"0": linear(4, 8), "1": norm, "3": linear(8, 2)}}
        tensors = {{name: zeros((1, 3), name) for name in {DTYPES}}} | {{"empty": zeros((0, 2))}}
        root = tf.train.Checkpoint(
            model=model, tied=model["0"].weight, many=[zeros(dtype="int64") for _ in range(6000)],
            epoch=zeros(dtype="int64"), lr=zeros(dtype="float64"), done=zeros(dtype="bool"),
            name=tf.Variable(""), **{{"a/b": tensors}},
        )
        root.read("tf/ckpt").assert_consumed()
        assert [int(variable) for variable in root.many] == list(range(6000))
        scalars = [getattr(root, name).numpy() for name in {list(values)}]
        assert scalars == [3, 0.5, True, "résumé".encode()]
        stored = tf.train.load_variable("tf/ckpt", "model/3/weight/.ATTRIBUTES/VARIABLE_VALUE")
        assert (stored == model["3"].weight.numpy()).all()
        arrays = {{name: it.numpy() for name, it in (tensors | {{"tied": root.tied}}).items()}}
        np.savez("seen", **{{name: it.ravel().view("uint8") for name, it in arrays.items()}})
        root.write("again/ckpt")
    """
    in_tensorflow(code, tmp_path)
    with np.load(tmp_path / "seen.npz") as seen:
        for name, tensor in (tensors | {"tied": model[0].weight}).items():
            assert seen[name].tobytes() == tensor_bytes(tensor), name
    assert_same(tc.load(tmp_path / "again/ckpt"), tc.load(tmp_path / "tf/ckpt"))


def test_every_variable_of_tensorflows_own_savers_is_read(tmp_path):
    code = """
        import keras
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(40), keras.layers.Dense(2)])
        model.compile("adam", "mse")
        model.train_on_batch(np.ones((3, 5)), np.ones((3, 2)))
        policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=300)
        options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
        checkpoint = tf.train.Checkpoint(model=model)
        tf.train.CheckpointManager(checkpoint, "managed", max_to_keep=2).save()
        manager = tf.train.CheckpointManager(checkpoint, "managed", max_to_keep=2)
        model.train_on_batch(np.ones((3, 5)), np.ones((3, 2)))
        manager.save()
        checkpoint.write("sliced/ckpt", options)
        np.savez("expected", *[it.numpy() for it in model.variables + model.optimizer.variables])

        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            values = tf.constant_initializer(np.arange(300.0).reshape(100, 3))
            one = tf.compat.v1.fixed_size_partitioner(1)
            tf.compat.v1.get_variable("scope/table", (100, 3), initializer=values, partitioner=one)
            session.run(tf.compat.v1.global_variables_initializer())
            tf.compat.v1.train.Saver(sharded=True).save(session, "named/model.ckpt", global_step=7)
    """
    (tmp_path / "named").mkdir()
    in_tensorflow(code, tmp_path)
    assert len(list(tmp_path.glob("sliced/ckpt.data-*"))) > 3
    with np.load(tmp_path / "expected.npz") as arrays:
        expected = sorted(array.tobytes() for array in arrays.values())
    for name in ("managed", "sliced/ckpt"):
        tc.convert(tmp_path / name, tmp_path / f"{name}.safetensors", "safetensors")
        tensors = {id(it): it for it in tc.load(tmp_path / f"{name}.safetensors").values()}
        assert sorted(map(tensor_bytes, tensors.values())) == expected
    assert_same(tc.load(tmp_path / "named"), {"scope.table": torch.arange(300.0).reshape(100, 3)})
