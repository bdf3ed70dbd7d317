"""Set-ups of the Trainer, with and without torchcairn."""

import contextlib
import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import jobs
import torchcairn as tc
from comparison import Augmented, Stream, assert_same_contents, compare
from torchcairn.integrations.transformers import Trainer, TrainerMixin

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}


def gpt2():
    return jobs.language_model()


def mixtral():
    config = transformers.MixtralConfig(
        **SIZES, vocab_size=64, num_key_value_heads=2, num_local_experts=2
    )
    return transformers.MixtralForCausalLM(config)


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=4, patch_size=2, **SIZES),
        text_config=transformers.LlamaConfig(vocab_size=65, **SIZES),
        image_token_index=64,
    )
    return transformers.LlavaForConditionalGeneration(config)


def partly_frozen():
    model = gpt2()
    model.transformer.h.requires_grad_(False)
    return model


def with_lora():
    config = peft.LoraConfig(
        r=2, fan_in_fan_out=True, task_type="CAUSAL_LM", modules_to_save=["ln_f"], lora_dropout=0.1
    )
    return peft.get_peft_model(gpt2(), config)


class Plain(torch.nn.Module):
    """No model of transformers, and in another memory format."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last)

    def forward(self, input_ids, labels):
        return {"loss": self.conv(input_ids.view(-1, 4, 2, 2).float()).square().mean()}

    def state_dict(self, *arguments, **keywords):
        weights = super().state_dict(*arguments, **keywords)
        return {name: it.contiguous() for name, it in weights.items()}


class OwnState(transformers.Trainer):
    """It keeps a number beside the optimizer, as GRPO does, by two ways to the step's path."""

    scale = 1.0

    def compute_loss(self, *arguments, **keywords):
        self.scale *= 0.5
        return self.scale * super().compute_loss(*arguments, **keywords)

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        step = f"checkpoint-{self.state.global_step}"
        Path(self._get_output_dir(trial), step, "half.json").write_text(str(self.scale / 2))
        Path(self.args.output_dir, step, "rest.json").write_text(str(self.scale / 2))

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            self.scale = sum(
                float(Path(checkpoint, it).read_text()) for it in ("half.json", "rest.json")
            )


class OwnFormat(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        torch.save(self.model.state_dict(), Path(output_dir, "mine.pt"))

    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        self.model.load_state_dict(torch.load(Path(resume_from_checkpoint, "mine.pt")))


class TrainedOnly(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        trained = {name: it for name, it in self.model.named_parameters() if it.requires_grad}
        super()._save(output_dir, trained)


class Swapping(transformers.Trainer):
    """Other weights are in place during a save, as with an average or a schedule-free optimizer."""

    def _negate(self):
        for it in self.model.parameters():
            it.data.neg_()

    def _save_checkpoint(self, model, trial):
        self._negate()
        super()._save_checkpoint(model, trial)
        self._negate()

    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._negate()


class Reworking(transformers.Trainer):
    """It reads what the library has written, and puts other weights in their place."""

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        step = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        weights = safetensors.torch.load_file(step / "model.safetensors")
        negated = {name: -it for name, it in weights.items()}
        safetensors.torch.save_file(negated, step / "model.safetensors", {"format": "pt"})
        shutil.copy(step / "trainer_state.json", step.with_name("latest.json"))

    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        Swapping._negate(self)


class SavingAgain(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        model.save_pretrained(Path(args.output_dir, f"checkpoint-{state.global_step}"))


class Listener(transformers.TrainerCallback):
    def __init__(self):
        self.heard = []

    def on_save(self, args, state, control, **_):
        step = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self.heard.append(
            (state.global_step, json.loads((step / "trainer_state.json").read_text())["epoch"])
        )

    def on_log(self, args, state, control, logs, **_):
        self.heard.append((state.global_step, logs.get("loss"), logs.get("eval_loss")))


@dataclass
class Scenario:
    arguments: dict = field(default_factory=dict)
    model: object = gpt2
    data: object = lambda: jobs.samples(10)
    cls: type = transformers.Trainer
    callbacks: tuple = ()
    stop_at: int = 4
    closes_gap: bool = False


SCENARIOS = {
    "inside an epoch": Scenario(),
    "at an epoch's end": Scenario({"save_steps": 5, "max_steps": 12}, stop_at=5),
    "in the second epoch": Scenario({"max_steps": 12}, stop_at=8),
    "by epochs": Scenario({"save_strategy": "epoch", "max_steps": 12}, stop_at=5),
    "accumulating": Scenario({"gradient_accumulation_steps": 2}, stop_at=2),
    "no limit": Scenario({"save_total_limit": None}),
    "best at the end": Scenario(
        {**EVALUATING, "load_best_model_at_end": True, "greater_is_better": True}
    ),
    "best alone": Scenario({**EVALUATING, "load_best_model_at_end": True, "save_total_limit": 1}),
    "adafactor": Scenario({"optim": "adafactor"}),
    "sgd with restarts": Scenario({"optim": "sgd", "lr_scheduler_type": "cosine_with_restarts"}),
    "on a plateau": Scenario({**EVALUATING, "lr_scheduler_type": "reduce_lr_on_plateau"}),
    "bfloat16": Scenario(model=lambda: gpt2().bfloat16()),
    "partly frozen": Scenario(model=partly_frozen),
    "lora": Scenario(model=with_lora),
    "a plain module": Scenario({"optim": "adamw_torch_fused"}, model=Plain),
    "stacked experts": Scenario(model=mixtral, closes_gap=True),
    "renamed tensors": Scenario(model=llava, closes_gap=True),
    "augmentation": Scenario(data=Augmented, closes_gap=True),
    "augmentation in workers": Scenario(
        {"dataloader_num_workers": 3}, data=Augmented, closes_gap=True
    ),
    "a stream": Scenario(data=Stream),
    "a stream in workers": Scenario(
        {"dataloader_num_workers": 2, "save_steps": 3}, data=Stream, stop_at=3
    ),
    "a stream's second pass": Scenario(
        {"max_steps": 12}, data=lambda: Stream(10), stop_at=8, closes_gap=True
    ),
    "a stream's end": Scenario({"gradient_accumulation_steps": 3}, data=lambda: Stream(10)),
    "a callback that saves the model again": Scenario(
        {**EVALUATING, "load_best_model_at_end": True}, callbacks=(SavingAgain,)
    ),
    "a subclass that reworks the files": Scenario(cls=Reworking),
    "a subclass's own state": Scenario(cls=OwnState),
    "a subclass's own format": Scenario(cls=OwnFormat),
    "a subclass that saves a part": Scenario(model=partly_frozen, cls=TrainedOnly),
    "a subclass that swaps weights": Scenario(cls=Swapping),
}


def same_files(ours, stock):
    if stock.suffix == ".safetensors":
        weights = (dict(sorted(safetensors.torch.load_file(it).items())) for it in (ours, stock))
        assert_same_contents(*weights)
    elif stock.suffix in (".pt", ".pth"):
        assert_same_contents(*(torch.load(it, weights_only=False) for it in (ours, stock)))
    elif stock.suffix == ".json":
        texts = (it.read_text().replace(str(it.parents[1]), "") for it in (ours, stock))
        timeless = (
            [it for it in text.splitlines() if "_runtime" not in it and "per_second" not in it]
            for text in texts
        )
        assert next(timeless) == next(timeless)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("name", SCENARIOS)
def test_it_is_as_with_the_library_alone(tmp_path, name):
    scenario = SCENARIOS[name]
    ours = type("Ours", (TrainerMixin, scenario.cls), {})

    def live(life):
        torch.manual_seed(0)
        model, listener = scenario.model(), Listener()
        with torch.no_grad():
            for it in model.parameters():
                it.mul_(2 if life.resume and it.requires_grad and name != "lora" else 1)
        usual = {"max_steps": 8, "per_device_train_batch_size": 2, "logging_steps": 1}
        arguments = jobs.training_arguments(jobs.Job(life.directory), **usual | scenario.arguments)
        trainer = (scenario.cls if life.is_stock else ours)(
            model,
            arguments,
            train_dataset=scenario.data(),
            eval_dataset=jobs.samples(2),
            callbacks=[listener, jobs.StopAfter(life.stop_at), *scenario.callbacks],
        )
        for _ in range(life.resume):
            Augmented()[0]  # The generators are elsewhere than they were.
        with contextlib.redirect_stdout(None):
            trainer.train(life.resume)
        return jobs.digest(model.float()), listener.heard

    compare(
        tmp_path,
        live,
        stop_at=scenario.stop_at,
        same_files=same_files,
        closes_gap=scenario.closes_gap,
    )


def resumed_after(change, directory, **changes):
    """The weights with the library alone, and with torchcairn."""
    for is_stock in (True, False):
        job = jobs.Job(directory / str(is_stock), stock=is_stock)
        jobs.train(jobs.trainer_for(replace(job, stop_at=2)))
        step = change(job.directory / "checkpoint-2") or job.directory / "checkpoint-2"
        yield jobs.train(jobs.trainer_for(job, **changes), str(step))


@pytest.mark.parametrize("changes", [{"data_seed": 7}, {"seed": 7}, {"ignore_data_skip": True}])
def test_the_data_follow_arguments_that_have_changed(tmp_path, changes):
    alone, ours = resumed_after(lambda _: None, tmp_path, **changes)
    assert ours == alone


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt"])
def test_a_deleted_optimizer_starts_afresh(tmp_path, name, caplog):
    alone, ours = resumed_after(lambda step: (step / name).unlink(), tmp_path, learning_rate=0.1)
    assert ours == alone
    assert "has been deleted" in caplog.text


def test_a_copy_of_the_files_at_the_top_resumes(tmp_path):
    def copy_top(step):
        copy = step.parent.with_name(f"copy of {step.parent.name}")
        return shutil.copytree(step, copy, ignore=shutil.ignore_patterns("*-assets"))

    alone, ours = resumed_after(copy_top, tmp_path)
    assert ours == alone


def test_what_a_subclass_of_ours_writes_after_the_save_is_committed(tmp_path):
    class Noting(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            step = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            (step / "size").write_text(str((step / "model.safetensors").stat().st_size))

    jobs.train(jobs.trainer_for(jobs.Job(tmp_path), cls=Noting))
    assert jobs.names(tmp_path) == ["checkpoint-4", "checkpoint-6"]
    assert int(tc.load_asset(tmp_path / "checkpoint-6", "size")) > 0
