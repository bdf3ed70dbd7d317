"""torchcairn.integrations.transformers."""

import json
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers

import jobs
import torchcairn as tc
from command import report, run
from comparison import Stream
from helpers import flip_data_bit
from jobs import Job, digest, language_model, launch, names, tear, train, trainer_for
from torchcairn.integrations.transformers import Trainer, TrainerMixin

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}


def opened(path):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        path, output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model


def test_from_pretrained_opens_a_step_that_holds_the_weights_once(tmp_path):
    trained = train(trainer_for(Job(tmp_path)))
    assert names(tmp_path) == ["checkpoint-4", "checkpoint-6"]
    assert digest(opened(tmp_path / "checkpoint-6")) == trained
    assert (tmp_path / "checkpoint-6/model.safetensors").stat().st_nlink == 2


@pytest.mark.parametrize("harm", [tear, flip_data_bit, lambda it: (it / "manifest.pb").unlink()])
def test_a_resume_goes_past_a_bad_newest_step(tmp_path, harm, caplog):
    unbroken = train(trainer_for(Job(tmp_path)))
    harm(tmp_path / "checkpoint-6")
    assert train(trainer_for(Job(tmp_path, resume=True)), True) == unbroken
    assert "passing over" in caplog.text or "falling back" in caplog.text
    tc.verify(tmp_path / "checkpoint-6")


def test_a_resume_goes_past_what_get_last_checkpoint_finds_torn(tmp_path):
    unbroken = train(trainer_for(Job(tmp_path)))
    tear(tmp_path / "checkpoint-6")
    (tmp_path / "checkpoint-4/trainer_state.json").unlink()  # As after a kill just past the commit.
    found = transformers.trainer_utils.get_last_checkpoint(tmp_path)
    assert train(trainer_for(Job(tmp_path, resume=True)), found) == unbroken

    tear(tmp_path / "checkpoint-4")
    with pytest.raises(ValueError, match="no finished checkpoint"):
        trainer_for(Job(tmp_path)).train(str(tmp_path / "checkpoint-4"))
    tear(tmp_path / "checkpoint-6")
    with pytest.raises(ValueError, match="no finished checkpoint"):
        trainer_for(Job(tmp_path)).train(True)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("first_lost", ["optimizer.pt", "scheduler.pt"])
def test_a_copy_that_broke_off_keeps_its_optimizer(tmp_path, first_lost, is_named):
    unbroken = train(trainer_for(Job(tmp_path / "unbroken")))
    train(trainer_for(Job(tmp_path / "run", stop_at=4)))
    step = tmp_path / "run/checkpoint-4"
    for file in step.iterdir():
        if file.name >= first_lost:  # rsync copies in the order of the names.
            file.unlink()
    resumed = trainer_for(Job(tmp_path / "run", resume=True))
    assert train(resumed, str(step) if is_named else True) == unbroken


def test_a_step_that_the_stock_trainer_left_torn_is_replaced(tmp_path):
    unbroken = train(trainer_for(Job(tmp_path, stock=True)))
    (tmp_path / "checkpoint-6/trainer_state.json").unlink()
    assert train(trainer_for(Job(tmp_path, resume=True)), True) == unbroken
    assert (tmp_path / "checkpoint-6/optimizer.pt").stat().st_nlink == 2
    assert digest(opened(tmp_path / "checkpoint-6")) == unbroken


def test_the_gradient_scaler_is_resumed(tmp_path):
    for scale in (8.0, 2.0):
        trainer = trainer_for(Job(tmp_path, steps=2))
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        trainer.train(resume_from_checkpoint=scale == 2)
    assert trainer.accelerator.scaler.get_scale() == 8


class SecondIsBest:
    def evaluate(self, *arguments, **keywords):
        metrics = {"eval_loss": abs(self.state.global_step - 4.0)}
        self.log(dict(metrics))
        self.control.should_evaluate = False
        return metrics


@pytest.mark.parametrize(
    "changes",
    [
        {"save_total_limit": None},
        {"save_total_limit": 1},
        {"save_total_limit": 1, "load_best_model_at_end": True, **EVALUATING},
        {"save_total_limit": 2, "load_best_model_at_end": True, **EVALUATING},
        {"save_total_limit": 3, "save_only_model": True, **EVALUATING},
        {"save_total_limit": 1, "save_strategy": "epoch"},
        {"save_strategy": "best", **EVALUATING},
    ],
    ids="-".join,
)
def test_the_arguments_mean_what_they_do_without_torchcairn(tmp_path, changes):
    outcomes = []
    for base in (transformers.Trainer, Trainer):
        job = Job(tmp_path / base.__module__, steps=10)
        trainer = trainer_for(job, cls=type("Scored", (SecondIsBest, base), {}), **changes)
        weights, steps = train(trainer), names(job.directory)
        state = json.loads((job.directory / steps[-1] / "trainer_state.json").read_text())
        bests = [trainer.state.best_model_checkpoint, state.pop("best_model_checkpoint")]
        bests = [it and Path(it).relative_to(job.directory) for it in bests]
        outcomes.append((weights, steps, bests, state))
    assert outcomes[1] == outcomes[0]
    if "load_best_model_at_end" in changes:
        assert report("ls", job.directory)["best_step"] == 4
    keys = tc.inspect(job.directory / steps[-1]).tensors
    assert any(it.startswith("optimizer.") for it in keys) != ("save_only_model" in changes)


def test_a_failed_save_removes_and_announces_nothing(tmp_path):
    heard = Listener()
    (tmp_path / "checkpoint-4/config.json/in the way").mkdir(parents=True)
    trainer = trainer_for(Job(tmp_path), save_total_limit=1)
    trainer.add_callback(heard)
    with pytest.raises(tc.StorageError, match=r"config\.json"):
        trainer.train()
    assert [step for step, *_ in heard.saves] == [2]
    tc.verify(tmp_path / "checkpoint-2")


class Listener(transformers.TrainerCallback):
    def __init__(self):
        self.saves = []

    def on_save(self, args, state, control, model, **_):
        saved = opened(f"{args.output_dir}/checkpoint-{state.global_step}")
        self.saves.append((state.global_step, digest(saved) == digest(model)))


@pytest.fixture
def slow_saves(monkeypatch):
    """No save looks finished until somebody waits for it."""
    monkeypatch.setattr(tc.SaveHandle, "done", lambda _: False)


@pytest.mark.usefixtures("slow_saves")
@pytest.mark.parametrize("reads_only_files", [False, True])
def test_callbacks_hear_of_a_step_once_it_is_whole(tmp_path, reads_only_files):
    trainer, heard = trainer_for(Job(tmp_path), save_total_limit=1), Listener()
    heard.reads_only_files = reads_only_files
    trainer.add_callback(heard)
    trainer.train()
    # Where training did not wait, the model has moved on.
    assert heard.saves == [(2, not reads_only_files), (4, not reads_only_files), (6, True)]


@pytest.mark.usefixtures("slow_saves")
def test_a_step_is_pushed_once_it_is_whole(tmp_path):
    pushed = []

    class Pushing(transformers.Trainer):
        def _push_from_checkpoint(self, checkpoint_folder):
            opened(checkpoint_folder)
            assert not any(
                it == "manifest.pb" or it.endswith(".data") for it in names(checkpoint_folder)
            )
            pushed.append((Path(checkpoint_folder).name, self.state.global_step))

    trainer = trainer_for(Job(tmp_path), cls=type("Both", (TrainerMixin, Pushing), {}))
    trainer.args.push_to_hub = True
    trainer.train()
    assert pushed == [(f"checkpoint-{step}", step) for step in (2, 4, 6)]
    assert names(tmp_path) == ["checkpoint-4", "checkpoint-6"]


@pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="it came with 5.0"
)
@pytest.mark.parametrize("step", [3, 4])
def test_the_answer_to_sigterm_is_whole_when_it_returns(tmp_path, step):
    class Preempting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == step:
                handlers = (
                    getattr(it, "jit_manager", None) for it in trainer.callback_handler.callbacks
                )
                control.should_training_stop = True
                next(filter(None, handlers)).execute_jit_checkpoint()
                tc.verify(tmp_path / f"b/checkpoint-{step}")
                raise jobs.Interrupted

    unbroken = train(trainer_for(Job(tmp_path / "a")))
    trainer = trainer_for(Job(tmp_path / "b"), enable_jit_checkpoint=True)
    trainer.add_callback(Preempting())
    try:
        train(trainer)
    finally:  # That puts back the signal's handler.
        trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    assert train(trainer_for(Job(tmp_path / "b", resume=True)), True) == unbroken


def lora(**options):
    return peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False, **options)


ADAPTERS = {
    "lora": lambda: lora(task_type="CAUSAL_LM", modules_to_save=["ln_f"]),
    "embeddings": lambda: lora(target_modules=["wte", "c_attn"]),
    "prompt encoder": lambda: peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    ),
}


def adapted(job, kind):
    base = language_model()
    base.transformer.wpe = torch.nn.Embedding(32, 8)  # With room for a prompt.
    torch.manual_seed(job.resume)
    return peft.get_peft_model(base, ADAPTERS[kind]()) if kind else base


def logits(model):
    return model.eval()(input_ids=jobs.tokens(0)[None]).logits


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_resume_exactly_and_open_with_peft(tmp_path, kind):
    job = Job(tmp_path / "a")
    unbroken = trainer_for(job, adapted(job, kind))
    weights = train(unbroken)
    job = Job(tmp_path / "b", stop_at=4)
    train(trainer_for(job, adapted(job, kind)))
    job = replace(job, stop_at=None, resume=True)
    assert train(trainer_for(job, adapted(job, kind)), True) == weights

    step = job.directory / "checkpoint-6"
    reopened = peft.PeftModel.from_pretrained(adapted(job, None), step)
    assert torch.equal(logits(reopened), logits(unbroken.model))
    assert not any("mlp.c_fc" in key for key in tc.inspect(step).tensors)
    unbroken.save_model(tmp_path / "stock")
    configs = (peft.PeftConfig.from_pretrained(it) for it in (step, tmp_path / "stock"))
    ours, stock = configs
    assert ours == stock


def test_further_adapters_get_folders(tmp_path):
    def with_two(job):
        model = adapted(job, "lora")
        model.add_adapter("other", lora(task_type="CAUSAL_LM"))
        return trainer_for(job, model)

    unbroken = with_two(Job(tmp_path / "a"))
    train(unbroken)
    train(with_two(Job(tmp_path / "b", stop_at=2)))
    resumed = with_two(Job(tmp_path / "b", resume=True))
    assert train(resumed, True) == digest(unbroken.model)
    other = peft.load_peft_weights(str(tmp_path / "b/checkpoint-6/other"))
    expected = peft.get_peft_model_state_dict(unbroken.model, adapter_name="other")
    torch.testing.assert_close(other, expected, rtol=0, atol=0)


def test_a_stock_run_of_an_adapter_goes_on_as_it_would_without_torchcairn(tmp_path):
    outcomes = []
    for stock in (True, False):
        begun = Job(tmp_path / str(stock), stop_at=2, stock=True)
        for job in (begun, replace(begun, stop_at=None, resume=True, stock=stock)):
            trainer = trainer_for(job, adapted(job, "lora"))
            train(trainer, job.resume)
        outcomes.append(logits(trainer.model))
    assert torch.equal(*outcomes)
    tc.verify(job.directory / "checkpoint-6")


def train_adapter(job):
    torch.manual_seed(jobs.rank())
    return train(trainer_for(job, adapted(job, "lora")), job.resume)


def test_a_sharded_adapter_resumes_exactly_and_is_exported(tmp_path):
    unbroken = launch(2, train_adapter, Job(tmp_path, sharded=True))
    tear(tmp_path / "checkpoint-6")
    assert launch(2, train_adapter, Job(tmp_path, sharded=True, resume=True)) == unbroken

    run("export", tmp_path / "checkpoint-6", tmp_path / "export")
    reopened = peft.PeftModel.from_pretrained(adapted(Job(tmp_path), None), tmp_path / "export")
    saved = tc.load(tmp_path / "checkpoint-6", select="model")["model"]
    torch.testing.assert_close(peft.get_peft_model_state_dict(reopened), saved, rtol=0, atol=0)


def train_to_the_best(job):
    cls = type("Scored", (SecondIsBest, Trainer), {})
    trainer = trainer_for(job, cls=cls, load_best_model_at_end=True, **EVALUATING)
    return train(trainer), names(job.directory)


def test_a_sharded_step_does_not_open_until_it_is_exported(tmp_path):
    best, steps = launch(2, train_to_the_best, Job(tmp_path / "run", sharded=True))
    assert steps == ["checkpoint-4", "checkpoint-6"]
    with pytest.raises(OSError, match=r"model\.safetensors"):
        opened(tmp_path / "run/checkpoint-4")
    run("export", tmp_path / "run/checkpoint-4", tmp_path / "export")
    assert digest(opened(tmp_path / "export")) == best


def test_seq2seq_trainer(tmp_path):
    class Seq2Seq(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    sizes = {"vocab_size": 64, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, decoder_start_token_id=0)
    )
    arguments = transformers.Seq2SeqTrainingArguments(
        str(tmp_path), max_steps=2, report_to=[], use_cpu=True
    )
    Seq2Seq(model, arguments, train_dataset=jobs.samples(4)).train()
    tc.verify(tmp_path / "checkpoint-2")
    reopened = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "checkpoint-2")
    assert digest(reopened) == digest(model)


def test_trl_keeps_its_model_card_and_its_tokenizer(tmp_path):
    import datasets  # noqa: PLC0415 - They are slow to import, and ranks do without them.
    import tokenizers  # noqa: PLC0415
    import trl  # noqa: PLC0415

    class Tuner(TrainerMixin, trl.SFTTrainer):
        pass

    words = tokenizers.models.WordLevel({"end": 0, "a": 1}, unk_token="end")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="end", pad_token="end"
    )
    data = datasets.Dataset.from_list(
        [{"input_ids": it["input_ids"].tolist()} for it in jobs.samples(8)]
    )
    results = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        settings = {
            "max_steps": 4,
            "save_steps": 2,
            "per_device_train_batch_size": 1,
            "bf16": False,
        }
        arguments = trl.SFTConfig(str(tmp_path), **settings, report_to=[], use_cpu=True)
        model = language_model(Job(tmp_path, resume=bool(resume)))
        results.append(
            train(Tuner(model, arguments, train_dataset=data, processing_class=tokenizer), resume)
        )
    assert results[0] == results[1] == digest(opened(tmp_path / "checkpoint-4"))
    assert tc.standing(tmp_path / "checkpoint-4") == "committed"
    assert (tmp_path / "README.md").exists()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint-4")("a")[
        "input_ids"
    ] == [1]


def test_an_unsupported_set_up_gets_stock_checkpoints_and_one_warning(tmp_path, caplog):
    unbroken = train(trainer_for(Job(tmp_path / "a")))
    train(trainer_for(Job(tmp_path / "b", stop_at=4), save_on_each_node=True))
    resumed = trainer_for(Job(tmp_path / "b", resume=True), save_on_each_node=True)
    assert train(resumed, True) == unbroken
    assert caplog.text.count("save_on_each_node is not supported") == 1
    assert tc.standing(tmp_path / "b/checkpoint-6") == "foreign"


@pytest.mark.parametrize("name", ["trainer_state.json", "rng_state.pth", "model.safetensors"])
def test_a_file_that_has_changed_at_the_top_stops_a_resume_until_it_is_deleted(tmp_path, name):
    unbroken = train(trainer_for(Job(tmp_path)))
    file = tmp_path / "checkpoint-6" / name
    changed = bytearray(file.read_bytes())
    changed[-2] ^= 1
    file.unlink()
    file.write_bytes(changed)
    (file.parent / "config.json").write_text("{}")  # That may be edited.
    with pytest.raises(tc.ConflictError, match=f"two checkpoints: '{name}'"):
        trainer_for(Job(tmp_path)).train(True)
    file.unlink()
    assert train(trainer_for(Job(tmp_path, resume=True)), True) == unbroken


def test_a_step_whose_optimizer_is_damaged_is_passed_over(tmp_path):
    unbroken = train(trainer_for(Job(tmp_path)))
    flip_data_bit(tmp_path / "checkpoint-6/optimizer.pt")
    assert train(trainer_for(Job(tmp_path, resume=True)), True) == unbroken
    assert names(tmp_path) == ["checkpoint-4", "checkpoint-6"]


def test_damage_between_the_tensors_of_a_torch_file_is_found(tmp_path):
    train(trainer_for(Job(tmp_path / "run", steps=2)))
    file = tmp_path / "run/checkpoint-2/optimizer.pt"
    tc.copy(file.parent, tmp_path / "sound")
    file.write_bytes(file.read_bytes().replace(b"exp_avg", b"exp_avh", 1))
    for call in (tc.verify, lambda it: tc.copy(it, tmp_path / "damaged")):
        with pytest.raises(tc.CorruptionError):
            call(file.parent)


def test_forgetting_to_resume_is_refused_before_anything_changes(tmp_path):
    train(trainer_for(Job(tmp_path / "run")))
    train(trainer_for(Job(tmp_path / "other", steps=2)))
    for start in (None, str(tmp_path / "other/checkpoint-2")):
        with pytest.raises(tc.AlreadyExistsError, match="at step 6"):
            trainer_for(Job(tmp_path / "run", steps=20, every=10)).train(start)
    assert names(tmp_path / "run") == ["checkpoint-4", "checkpoint-6"]
    train(trainer_for(Job(tmp_path / "run", steps=2, options={"overwrite": True})))
    assert names(tmp_path / "run") == ["checkpoint-2"]


def test_a_moved_run_keeps_its_best_step(tmp_path):
    cls = type("Scored", (SecondIsBest, Trainer), {})
    options = {"cls": cls, "load_best_model_at_end": True, **EVALUATING}
    best = train(trainer_for(Job(tmp_path / "a"), **options))
    (tmp_path / "a").rename(tmp_path / "b")
    assert train(trainer_for(Job(tmp_path / "b", steps=12, resume=True), **options), True) == best
    assert names(tmp_path / "b") == ["checkpoint-12", "checkpoint-4"]


def test_no_file_has_the_token(tmp_path):
    trainer = trainer_for(Job(tmp_path, steps=2), hub_token="dummy-secret")
    trainer.train()
    trainer.save_model()
    assert not any(b"dummy-secret" in it.read_bytes() for it in tmp_path.rglob("*") if it.is_file())
    assert trainer.args.hub_token


def test_a_model_may_gain_a_buffer_and_change_its_dtype_unless_strict(tmp_path):
    train(trainer_for(Job(tmp_path, steps=2)))
    model = language_model().double()
    model.register_buffer("seen", torch.zeros(()))
    with pytest.raises(tc.MismatchError, match="seen"):
        trainer_for(Job(tmp_path, options={"strict": True}), model).train(True)
    train(trainer := trainer_for(Job(tmp_path), model), True)
    assert {int(it["step"]) for it in trainer.optimizer.state.values()} == {6}


def test_a_step_that_is_narrowed_makes_the_library_alone_fail(tmp_path):
    train(trainer_for(Job(tmp_path, steps=2, options={"store_as": {"optimizer": torch.bfloat16}})))
    with pytest.raises(RuntimeError, match="data/0"):
        trainer_for(Job(tmp_path, stock=True)).train(True)
    train(trainer_for(Job(tmp_path)), True)


def test_a_stream_goes_on_from_its_state(tmp_path):
    for job in (Job(tmp_path, stop_at=4), Job(tmp_path, resume=True)):
        trainer = trainer_for(job)
        trainer.train_dataset = stream = Stream()
        train(trainer, job.resume)
    assert stream.made[0] == 4


def test_a_follower_serves_a_run_of_adapters(tmp_path):
    job = Job(tmp_path)
    train(trainer := trainer_for(job, adapted(job, "lora")))
    fresh = adapted(replace(job, resume=True), "lora")
    with tc.Follower(tmp_path, fresh.eval(), poll_seconds=None).lease() as (served, step):
        assert step == 6
        assert torch.equal(logits(served), logits(trainer.model))


def test_steps_share_the_frozen_weights(tmp_path):
    def trainer(job):
        model = language_model()
        model.transformer.h.requires_grad_(False)
        return trainer_for(job, model)

    trained = train(trainer(Job(tmp_path, options={"reuse": True})))
    frozen = "model-00001-of-00002.safetensors"
    assert (tmp_path / "checkpoint-4" / frozen).samefile(tmp_path / "checkpoint-6" / frozen)
    assert digest(opened(tmp_path / "checkpoint-6")) == trained
    assert train(trainer(Job(tmp_path, stock=True)), str(tmp_path / "checkpoint-4")) == trained
