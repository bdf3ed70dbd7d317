"""torchcairn beside packages that bring a Protobuf or an Arrow. tools/test-install runs this."""

import pytest

import object_store
from helpers import run_python

# Each imports a package, and makes it use its own copy.
NEIGHBOURS = {
    "onnx": """
import onnx
assert onnx.TensorProto.FromString(onnx.TensorProto(dims=[2]).SerializeToString()).dims == [2]
onnx.checker.check_model(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])))
""",
    "pyarrow": """
import os, pyarrow, pyarrow.fs
assert pyarrow.array(range(100_000)).sum().as_py() == 4_999_950_000
if endpoint := os.environ.get("AWS_ENDPOINT_URL"):
    store = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=os.environ["AWS_REGION"])
    with store.open_output_stream("checkpoints/by-pyarrow") as file:
        file.write(b"its own")
    assert store.open_input_stream("checkpoints/by-pyarrow").read() == b"its own"
""",
    "tensorflow": """
import tensorflow as tf
assert tf.io.parse_tensor(tf.io.serialize_tensor([1, 2]), tf.int32).numpy().tolist() == [1, 2]
""",
    "transformers": """
import transformers
transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1))
""",
}

TORCHCAIRN = """
import torch, torchcairn as tc
state = {"weights": torch.arange(12.0).view(3, 4), "values": [1, 2.5, "three"]}
tc.save(sys.argv[1], state)
assert str(tc.load(sys.argv[1])) == str(state)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Where to save, and the environment that it takes."""
    directory = tmp_path_factory.mktemp("store")
    if object_store.MINIO is None:
        yield directory, None
        return
    with object_store.Server(directory) as server:
        settings = object_store.client_settings(server.endpoint)
        yield f"s3://{object_store.BUCKET}", object_store.environment_with(settings)


@pytest.mark.parametrize("first", ["neighbour", "torchcairn"])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_both_work_in_either_order(name, first, store):
    root, environment = store
    path = f"{root}/{name}-{first}"
    turns = [TORCHCAIRN] * (first == "torchcairn") + [NEIGHBOURS[name], TORCHCAIRN]
    # The last save is still under way when the neighbour shuts down.
    code = "".join(turns) + f"tc.save_async({path + '-end'!r}, torch.ones(8 << 20))"
    run_python(code, path, env=environment)
    run_python("import torchcairn as tc; tc.verify(sys.argv[1])", path + "-end", env=environment)
