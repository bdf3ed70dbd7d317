"""torchcairn.integrations.accelerate."""

import copy
import pickle
import shutil
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch

import jobs
import torchcairn as tc
from helpers import assert_same, flip_data_bit, small_model
from jobs import Job, Progress, launch, names, tear, with_accelerate
from torchcairn.integrations.accelerate import Accelerator


def prepared(seed, cls=Accelerator, **options):
    accelerator, model = cls(cpu=True, **options), small_model(seed)
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))


def automatic(directory, **options):
    project = accelerate.utils.ProjectConfiguration(
        str(directory), automatic_checkpoint_naming=True, **options
    )
    return {"project_config": project}


@pytest.mark.parametrize("harm", [tear, flip_data_bit])
def test_a_bad_newest_directory_is_passed_over_and_replaced(tmp_path, harm):
    unbroken = with_accelerate(Job(tmp_path))
    assert names(tmp_path / "checkpoints") == ["checkpoint_1", "checkpoint_2"]
    harm(tmp_path / "checkpoints/checkpoint_2")
    assert with_accelerate(Job(tmp_path, resume=True)) == unbroken
    assert names(tmp_path / "checkpoints") == ["checkpoint_1", "checkpoint_2"]
    tc.verify(tmp_path / "checkpoints/checkpoint_2")


def test_with_a_limit_of_one_a_failed_save_leaves_the_last(tmp_path):
    accelerator, *_ = prepared(0, **automatic(tmp_path, total_limit=1))
    with pytest.raises(tc.NotFoundError, match="no finished checkpoint"):
        accelerator.load_state()
    first = accelerator.save_state()
    (tmp_path / "checkpoints/checkpoint_1/model.safetensors/in the way").mkdir(parents=True)
    accelerator.save_state()
    with pytest.raises(tc.StorageError):
        accelerator.end_training()
    tc.verify(first)
    with pytest.raises(ValueError, match="exists already"):
        prepared(0, **automatic(tmp_path))[0].save_state()


def test_a_named_directory_keeps_the_user_s_files_and_replaces_accelerate_s(tmp_path):
    prepared(0, accelerate.Accelerator)[0].save_state(tmp_path)
    (tmp_path / "notes.txt").touch()
    accelerator, model, _ = prepared(1)
    accelerator.step = 3
    assert accelerator.save_state(tmp_path) == tmp_path
    accelerator.wait_for_checkpoint()
    assert [it for it in names(tmp_path) if "-" not in it] == [
        "manifest.pb",
        "model.safetensors",
        "notes.txt",
        "optimizer.bin",
        "random_states_0.pkl",
    ]
    expected = dict(model.state_dict())
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0
    )

    evaluator = Accelerator(cpu=True)  # It has no optimizer.
    other = evaluator.prepare(small_model(2))
    evaluator.load_state(tmp_path)
    assert_same(dict(other.state_dict()), expected)
    assert evaluator.step == 3
    evaluator.register_for_checkpointing(Progress())
    with pytest.raises(tc.MismatchError, match="0 registered objects"):
        evaluator.load_state(tmp_path)


def test_hooks_take_a_model_over_and_their_files_are_committed(tmp_path):
    def save(_models, weights, directory):
        assert Path(directory).name == "step-1"
        (Path(directory) / "own").mkdir()
        torch.save(weights.pop(), Path(directory) / "own/weights.pt")

    def load(models, directory):
        models.pop().load_state_dict(torch.load(Path(directory) / "own/weights.pt"))

    def with_hooks(seed):
        accelerator, model, optimizer = prepared(seed)
        second = accelerator.prepare(small_model(seed + 10))
        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
        return accelerator, lambda: [it.state_dict() for it in (model, second, optimizer)]

    (saver, saved), (loader, loaded) = with_hooks(0), with_hooks(1)
    saver.save_state(tmp_path / "step-1")
    saver.end_training()
    loader.load_state(tmp_path / "step-1")
    assert_same(loaded(), saved())
    info = tc.inspect(tmp_path / "step-1")
    assert sorted(info.assets) == ["own/weights.pt", "random_states_0.pkl"]
    assert not any(key.startswith("model_1.") for key in info.tensors)
    assert names(tmp_path) == ["step-1"]


def read_on_after_a_resume(job):
    def start():
        loading = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator, progress = Accelerator(cpu=True, dataloader_config=loading), Progress()
        accelerator.register_for_checkpointing(progress)
        return accelerator, progress, accelerator.prepare(torch.utils.data.DataLoader(range(12)))

    accelerator, progress, loader = start()
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    position = copy.deepcopy(loader.state_dict())
    progress.step = 5 + jobs.rank()
    accelerator.save_state(job.directory)
    accelerator.wait_for_checkpoint()
    rest = [int(it) for it in batches]
    if jobs.IS_OLDEST:  # Its own state_dict() is off by the batches that it has fetched ahead.
        (loader := start()[2]).load_state_dict(position)
        rest = [int(it) for it in loader]
    assert 0 < len(rest) < len(loader)
    accelerator, progress, loader = start()
    accelerator.load_state(job.directory)
    assert ([int(it) for it in loader], progress.step) == (rest, 5 + jobs.rank())


def read_on_alone(job):
    loading = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator, progress = Accelerator(cpu=True, dataloader_config=loading), Progress()
    accelerator.register_for_checkpointing(progress)
    accelerator.prepare(torch.utils.data.DataLoader(range(12)))
    with pytest.raises(tc.MismatchError, match="exclude='loader'"):
        accelerator.load_state(job.directory)
    accelerator.load_state(job.directory, exclude="loader")
    assert progress.step == 5  # The first rank's, as in the library.


def test_each_rank_gets_its_loader_s_position_and_its_objects(tmp_path):
    launch(2, read_on_after_a_resume, Job(tmp_path))
    launch(1, read_on_alone, Job(tmp_path))


def save_on_the_main_process_alone(job):
    accelerator, model, _ = prepared(0)
    accelerator.checkpoint_options = {"local": True, "background": True}
    bulk = accelerator.prepare(torch.nn.Linear(3000, 3000))  # It outlasts the barrier.
    accelerator.register_save_state_pre_hook(lambda *_: None)
    if accelerator.is_main_process:
        accelerator.save_state(job.directory)
    else:
        with pytest.raises(ValueError, match="process 1 has called"):
            accelerator.save_state(job.directory)
    torch.distributed.barrier()
    saved = [jobs.digest(it) for it in (model, bulk)]
    for it in (*model.parameters(), *bulk.parameters()):
        it.detach().zero_()
    accelerator.load_state(job.directory)
    assert [jobs.digest(it) for it in (model, bulk)] == saved
    accelerator.end_training()


def test_the_main_process_may_save_alone_and_the_others_load_what_it_saves(tmp_path):
    launch(2, save_on_the_main_process_alone, Job(tmp_path))


def test_an_unsupported_set_up_gets_stock_checkpoints_and_one_warning(tmp_path, caplog):
    accelerator, model, _ = prepared(0, **automatic(tmp_path, save_on_each_node=True))
    for _ in range(2):
        assert (accelerator.save_state() / "optimizer.bin").exists()
    assert caplog.text.count("save_on_each_node is not supported") == 1
    accelerator, other, _ = prepared(1, **automatic(tmp_path, save_on_each_node=True))
    accelerator.load_state()
    assert_same(other.state_dict(), model.state_dict())


def test_a_stock_save_over_ours_is_not_hidden(tmp_path):
    ours, model, _ = prepared(0)
    ours.save_state(tmp_path)
    ours.wait_for_checkpoint()
    stock, newer, _ = prepared(1, accelerate.Accelerator)
    stock.save_state(tmp_path)
    with pytest.raises(tc.ConflictError, match=r"delete manifest\.pb"):
        ours.load_state(tmp_path)
    for it in [tmp_path / "manifest.pb", *tmp_path.glob("[0-9a-f]" * 20 + "*")]:
        tc.remove(it, everything=True)
    ours.load_state(tmp_path)
    assert_same(model.state_dict(), newer.state_dict())


def with_slow_saves(**options):
    accelerator = Accelerator(cpu=True, **options)
    return accelerator, accelerator.prepare(torch.nn.Linear(2000, 2000))


def copy_rename_and_rotate(job):
    accelerator, model = with_slow_saves()
    for value in (1, 2):
        accelerator.unwrap_model(model).bias.data.fill_(value)
        accelerator.save_state(job.directory / "latest")
        weights = safetensors.torch.load_file(job.directory / "latest/model.safetensors")
        assert weights["bias"][0] == value
        accelerator.wait_for_everyone()
    accelerator.save_state(job.directory / "draft")
    if accelerator.is_main_process:
        (job.directory / "draft").rename(job.directory / "final")
        shutil.rmtree(job.directory / "latest")
        tc.verify(job.directory / "final")
    accelerator.end_training()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_directory_that_the_script_names_is_whole_when_the_call_returns(tmp_path, ranks):
    launch(ranks, copy_rename_and_rotate, Job(tmp_path))
    assert names(tmp_path) == ["final"]


USES = {
    "the barrier": lambda accelerator, _: accelerator.wait_for_everyone(),
    "the path's text": lambda _, path: f"{path}",
    "a file in the path": lambda _, path: path / "model.safetensors",
    "a copy of the path": lambda _, path: Path(path),
    "a pickle of the path": lambda _, path: pickle.dumps(path),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("is_automatic", [True, False])
def test_a_save_in_the_background_is_waited_for_by(tmp_path, is_automatic, use):
    accelerator, _ = with_slow_saves(**automatic(tmp_path) if is_automatic else {})
    accelerator.checkpoint_options = {} if is_automatic else {"background": True}
    place = tmp_path / "checkpoints/checkpoint_0"
    path = accelerator.save_state(place)
    assert accelerator._save_in_flight is not None
    USES[use](accelerator, path)
    assert (place / "model.safetensors").exists()
    assert path == place
    assert type(path) is type(place)
    accelerator.end_training()
