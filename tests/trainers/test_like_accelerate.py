"""Loops with Accelerate, with and without torchcairn."""

import enum
from dataclasses import dataclass, field
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

import jobs
import torchcairn as tc
from comparison import Augmented, Life, Stream, assert_same_contents, compare
from torchcairn.integrations.accelerate import Accelerator


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last)
        self.dropout = torch.nn.Dropout(0.2)

    def forward(self, input_ids, labels):
        return self.conv(self.dropout(input_ids.view(-1, 4, 2, 2) / 64)).square().mean()


class Phase(enum.Enum):
    WARM = 1


class Odd:
    """Only a pickle can hold its state."""

    def state_dict(self):
        return {"phase": Phase.WARM, "part": slice(3)}

    def load_state_dict(self, state):
        assert state == self.state_dict()


def own_format(accelerator):
    """As diffusers' scripts do: only the main process takes the weights."""

    def save(models, weights, folder):
        if accelerator.is_main_process:
            Path(folder, "net").mkdir()
            torch.save(weights.pop(), Path(folder, "net/weights.pt"))

    def load(models, folder):
        models.pop().load_state_dict(torch.load(Path(folder, "net/weights.pt")))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def edited_weights(accelerator):
    def save(models, weights, folder):
        weights[0] = {name: -it.contiguous() for name, it in weights[0].items()}

    def negate(module, keys):
        for it in module.parameters():
            it.data.neg_()

    accelerator.register_save_state_pre_hook(save)
    accelerator._models[0].register_load_state_dict_post_hook(negate)


def keeps_a_log(accelerator):
    """It also writes the weights, under the name that Accelerate then takes."""

    def save(models, weights, folder):
        torch.save(Path(folder).name, Path(folder).with_name("latest"))
        torch.save("mine", Path(folder, "model.safetensors"))

    accelerator.register_save_state_pre_hook(save)


@dataclass
class Scenario:
    data: object = lambda: DataLoader(jobs.samples(10), 2)
    loading: dict = field(default_factory=dict)
    set_up: object = lambda accelerator: None
    saving: dict = field(default_factory=dict)
    is_automatic: bool = True
    stop_at: int = 4
    closes_gap: bool = True  # Even a loader that is not shuffled draws a number as it starts.


def shuffled(**options):
    return lambda: DataLoader(Augmented(), 2, shuffle=True, **options)


SCENARIOS = {
    "inside an epoch": Scenario(),
    "at an epoch's end": Scenario(stop_at=10, closes_gap=False),
    "named directories": Scenario(is_automatic=False),
    "without safetensors": Scenario(saving={"safe_serialization": False}),
    "augmentation": Scenario(shuffled(), stop_at=8),
    "augmentation in workers": Scenario(shuffled(num_workers=3), stop_at=4),
    "a seedable sampler": Scenario(shuffled(), {"use_seedable_sampler": True}, stop_at=8),
    "a seedable sampler's next epoch": Scenario(
        shuffled(), {"use_seedable_sampler": True}, stop_at=10
    ),
    **{
        f"a loader with a state, at step {step}": Scenario(
            shuffled(), {"use_stateful_dataloader": True}, stop_at=step
        )
        for step in (2, 8, 10)
    },
    "a hook that keeps a log": Scenario(set_up=keeps_a_log, is_automatic=False),
    "a stream": Scenario(lambda: DataLoader(Stream(10), 2), stop_at=2),
    "a second model": Scenario(set_up=lambda it: it.prepare(torch.nn.Linear(2, 2))),
    "an odd object": Scenario(
        set_up=lambda it: it.register_for_checkpointing(Odd()), stop_at=10, closes_gap=False
    ),
    "a hook's own format": Scenario(set_up=own_format),
    "a hook that edits weights": Scenario(set_up=edited_weights, stop_at=10, closes_gap=False),
}


def train(life, scenario):
    project = accelerate.utils.ProjectConfiguration(
        str(life.directory), automatic_checkpoint_naming=scenario.is_automatic, total_limit=2
    )
    loading = accelerate.DataLoaderConfiguration(**scenario.loading)
    cls = accelerate.Accelerator if life.is_stock else Accelerator
    accelerator = cls(cpu=True, project_config=project, dataloader_config=loading)
    life.seed()
    model, progress = Net(), jobs.Progress()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, optimizer, scheduler, scenario.data()
    )
    accelerator.register_for_checkpointing(progress)
    scenario.set_up(accelerator)
    if life.resume:
        accelerator.load_state(
            None if scenario.is_automatic else life.directory / f"step_{scenario.stop_at}"
        )
        project.iteration = progress.step // 2
    per_epoch = -(-5 // jobs.size())
    try:
        while progress.step < 14:
            skipped = 0 if loading.use_stateful_dataloader else progress.step % per_epoch
            for batch in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
                accelerator.backward(model(**batch))
                for part in (optimizer, scheduler):
                    part.step()
                optimizer.zero_grad()
                progress.step += 1
                if progress.step % 2 == 0:
                    accelerator.save_state(
                        life.directory / f"step_{progress.step}", **scenario.saving
                    )
                if progress.step == life.stop_at:
                    raise jobs.Interrupted
    finally:
        getattr(accelerator, "wait_for_checkpoint", int)()
        accelerator.wait_for_everyone()
        accelerate.state.GradientState._reset_state()
    return jobs.digest(accelerator.unwrap_model(model)), project.iteration


def same_files(ours, stock):
    if stock.suffix == ".safetensors":
        assert_same_contents(
            *(dict(sorted(safetensors.torch.load_file(it).items())) for it in (ours, stock))
        )
    elif stock.is_file():
        assert_same_contents(*(torch.load(it, weights_only=False) for it in (ours, stock)))


def compare_loops(job, name):
    scenario = SCENARIOS[name]
    checks = same_files if jobs.rank() == 0 else lambda *_: None
    compare(
        job.directory,
        lambda life: train(life, scenario),
        stop_at=scenario.stop_at,
        same_files=checks,
        closes_gap=scenario.closes_gap,
    )


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("name", SCENARIOS)
def test_it_is_as_with_the_library_alone(tmp_path, name):
    compare_loops(jobs.Job(tmp_path), name)


@pytest.mark.parametrize("name", ["augmentation", "a hook's own format"])
def test_so_it_is_on_two_ranks(tmp_path, name):
    jobs.launch(2, compare_loops, jobs.Job(tmp_path), name)


def test_slots_in_another_memory_format_are_stored_once(tmp_path):
    train(Life(tmp_path), SCENARIOS["inside an epoch"])
    step = tmp_path / "checkpoints/checkpoint_6"
    slots = torch.load(step / "optimizer.bin")["state"][0]
    assert slots["exp_avg"].is_contiguous(memory_format=torch.channels_last)
    assert not any(key.startswith("_files") for key in tc.inspect(step).tensors)
    key = "optimizer.state.model.conv.weight.exp_avg"
    with tc.open(step) as reader:
        assert torch.equal(reader[key][1:, :3, 1], slots["exp_avg"][1:, :3, 1])


def test_a_hook_finds_what_it_wrote_into_the_directory_before(tmp_path):
    def note(models, weights, folder):
        with Path(folder, "history").open("a") as file:
            file.write("x")

    accelerator = Accelerator(cpu=True)
    accelerator.register_save_state_pre_hook(note)
    for _ in range(3):
        accelerator.save_state(tmp_path)
    accelerator.end_training()
    assert (tmp_path / "history").read_text() == "xxx"
