"""torchcairn.integrations.dcp beside torch.distributed.checkpoint."""

import inspect
import io

import pytest
import torch
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncSaveResponse
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchcairn as tc
from helpers import assert_same, run_python
from ranks import run_ranks
from torchcairn.integrations import dcp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class App:
    """The usual idiom."""

    def __init__(self, seed, wrap=lambda model: model):
        torch.manual_seed(seed)
        self.model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 + seed)

    def state_dict(self):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )

    def train(self, steps):
        for step in steps:
            self.model(torch.full((2, 4), step + 1.0)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        whole = (getattr(it, "full_tensor", it.detach)() for it in self.model.parameters())
        return [it.tolist() for it in whole]


def test_importing_the_package_imports_no_library():
    run_python(
        "import sys, torchcairn.integrations\n"
        "assert 'torch.distributed.checkpoint' not in sys.modules"
    )


@pytest.mark.parametrize("name", ["save", "async_save", "load"])
def test_the_signatures_are_those_of_pytorch(name):
    def outline(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return {(it.name, it.kind, it.default) for it in parameters}

    assert outline(stock) <= outline(dcp)


def nest(number):
    return {
        "tensors": {
            "a": torch.full((3,), number),
            "list": [torch.full((2,), number), {"b": number}],
        },
        "values": {
            "history": [number] * (number + 1),
            "pair": (number, "x"),
            "none": number or None,
        },
        "buffer": io.BytesIO(bytes([number])),
        "step": number,
    }


def test_a_load_does_what_pytorch_s_does(tmp_path):
    results = []
    for library in (stock, dcp):
        saved = nest(2) | {"unasked": torch.ones(1)}
        saved["tensors"]["a"] = saved["tensors"]["a"].double()
        metadata = library.save(saved, checkpoint_id=tmp_path / library.__name__)
        state = nest(0)
        tensor = state["tensors"]["a"]
        library.load(state, checkpoint_id=tmp_path / library.__name__)
        assert state["tensors"]["a"] is tensor
        state["buffer"] = state["buffer"].getvalue()
        results.append([state, sorted(metadata.state_dict_metadata)])
    assert_same(results[1], results[0])
    assert results[1][0]["step"] == 2


def test_a_key_that_was_not_saved_is_an_error_unless_the_planner_allows_it(path):
    dcp.save({"a": torch.ones(2), "b": 1}, storage_writer=dcp.FileSystemWriter(path))
    state = {"a": torch.zeros(2), "new": 5}
    with pytest.raises(tc.CheckpointError, match="new"):
        dcp.load(state, checkpoint_id=path)
    assert not state["a"].any()
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, storage_reader=dcp.FileSystemReader(path), planner=partial)
    assert_same(state, {"a": torch.ones(2), "new": 5})
    with pytest.raises(tc.MismatchError):
        dcp.load({"a": torch.zeros(3)}, checkpoint_id=path, planner=partial)


@pytest.mark.parametrize("live", [[], None])
def test_keys_below_a_value_s_are_not_taken_for_it(path, live):
    dcp.save({"states": [{"shard": 1}], "a": torch.ones(1), "a.b": 2}, checkpoint_id=path)
    with pytest.raises(tc.MismatchError, match="states"):
        dcp.load({"states": live}, checkpoint_id=path)
    dcp.load(state := {"a": torch.zeros(1)}, checkpoint_id=path)
    assert state["a"] == 1


def test_the_writer_and_the_reader_may_come_second(path):
    dcp.save({"a": 1}, dcp.FileSystemWriter(path))
    dcp.load(state := {"a": 0}, dcp.FileSystemReader(path))
    assert (state, tc.standing(path)) == ({"a": 1}, "committed")


@pytest.mark.filterwarnings("ignore")
def test_extensions_and_other_urls_are_left_to_pytorch(path):
    class Noting(StreamTransformExtension):
        registry_name = staticmethod(lambda: "noting")
        from_descriptor = staticmethod(lambda _: Noting())
        get_descriptor = lambda _: "noting/1"  # noqa: E731
        transform_to = transform_from = staticmethod(lambda it: calls.append(1) or it)

    calls = []
    dcp.save(
        {"a": torch.ones(1)}, storage_writer=dcp.FileSystemWriter(path, _extensions=[Noting()])
    )
    assert (calls, tc.standing(path)) == ([1], "foreign")
    dcp.save({"a": torch.ones(1)}, checkpoint_id=f"memory://{path}")
    dcp.load(state := {"a": torch.zeros(1)}, checkpoint_id=f"memory://{path}")
    assert state["a"] == 1


def test_a_failure_that_nobody_asks_for_fails_the_exit(path):
    job = """
        import resource, signal, time, torch, torchcairn.integrations.dcp as dcp
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        saving = dcp.async_save({"w": torch.ones(1 << 16)}, checkpoint_id=sys.argv[1])
        while not saving.done():
            time.sleep(0.01)
    """
    assert run_python(job, path, check=False).returncode == 1


def test_futures(path, caplog):
    weights = torch.ones(1000)
    future = dcp.async_save({"w": weights}, checkpoint_id=path)
    weights.zero_()
    assert future.result().state_dict_metadata["w"].size == (1000,)
    assert tc.load(path)["w"].all()

    stager = DefaultStager(StagingOptions(False, False, True, False))
    response = dcp.async_save({"w": weights}, checkpoint_id=path, async_stager=stager)
    assert isinstance(response, AsyncSaveResponse)
    response.staging_completion.result()
    response.upload_completion.result()
    stager.close()
    assert not tc.load(path)["w"].any()

    (path / "2/.metadata/in the way").mkdir(parents=True)
    with pytest.raises(tc.StorageError):
        dcp.async_save({"w": weights}, checkpoint_id=path / "2").result()
    assert "a background save failed" in caplog.text


def test_pytorch_s_directory_is_resumed_and_replaced(path):
    app = App(0)
    app.train(range(2))
    stock.save({"app": app}, checkpoint_id=path)
    resumed = App(1)
    dcp.load({"app": resumed}, checkpoint_id=path)
    assert resumed.train([2]) == app.train([2])
    with pytest.raises(tc.AlreadyExistsError):
        dcp.save({"app": app}, storage_writer=dcp.FileSystemWriter(path, overwrite=False))

    dcp.save({"app": app}, checkpoint_id=path)
    assert not list(path.glob("*.distcp"))
    assert b"torchcairn" in (path / ".metadata").read_bytes()
    resumed = App(1)
    dcp.load({"app": resumed}, checkpoint_id=path)
    assert resumed.train([3]) == app.train([3])


def test_a_planner_of_one_s_own_is_left_to_pytorch_with_one_warning(tmp_path, caplog):
    class Planner(stock.DefaultSavePlanner):
        pass

    class LoadPlanner(stock.DefaultLoadPlanner):
        pass

    for name in "ab":
        dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / name, planner=Planner())
    assert caplog.text.count("planner=Planner") == 1
    assert tc.standing(tmp_path / "a") == "foreign"

    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "a")
    with pytest.raises(tc.AlreadyExistsError, match="planner=Planner"):
        dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "a", planner=Planner())
    with pytest.raises(tc.UnsupportedError, match="planner=LoadPlanner"):
        dcp.load({"w": torch.ones(2)}, checkpoint_id=tmp_path / "a", planner=LoadPlanner())


def save_and_resume(rank, path, wrap):
    app = App(0, wrap)
    saved = app.train(range(2))
    future = dcp.async_save({"app": app, f"cursor{rank}": rank + 5}, checkpoint_id=path)
    unbroken = app.train(range(2, 4))
    future.result()
    state = {"app": App(1, wrap), f"cursor{rank}": 0}
    dcp.load(state, checkpoint_id=path)
    assert (state["app"].train(range(2, 4)), state[f"cursor{rank}"]) == (unbroken, rank + 5)
    return saved


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
def test_ranks_resume_exactly_and_one_process_takes_over(path, wrap):
    saved = run_ranks(2, save_and_resume, path, wrap)[0]
    app = App(1)
    dcp.load({"app": app}, checkpoint_id=path)
    assert app.train([]) == saved
    assert {int(it["step"]) for it in app.optimizer.state.values()} == {2}


def test_a_stock_save_over_ours_is_not_hidden(path):
    dcp.save({"x": torch.ones(1)}, checkpoint_id=path)
    stock.save({"x": torch.full((1,), 2.0)}, checkpoint_id=path)
    with pytest.raises(tc.ConflictError, match=r"delete manifest\.pb"):
        dcp.load(state := {"x": torch.zeros(1)}, checkpoint_id=path)
    for it in [path / "manifest.pb", *path.glob("[0-9a-f]" * 20 + "*")]:
        tc.remove(it, everything=True)
    dcp.load(state, checkpoint_id=path)
    assert state["x"] == 2
