"""Wrappers, configurations and metrics of other libraries."""

import datetime
import enum

import attrs
import pydantic
import pytest
import torch
import torchmetrics
import transformers
from library_objects import WRAPPERS, released_objects, step
from omegaconf import OmegaConf
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import torchcairn as tc
from helpers import ROOT, assert_same, small_model


def test_what_the_first_release_stored_restores_strictly():
    live, expected = released_objects(0), released_objects(3)
    tc.restore(ROOT / "tests/data/first_release/library_objects", live)
    for name in ("accelerate", "lightning", "schedulefree", "sam"):
        for state in (live, expected):
            step(*state[name].values())
        torch.testing.assert_close(*(it[name]["model"].state_dict() for it in (live, expected)))
    assert live["metric"].sum_value == 3
    for name in ("omegaconf", "config", "progress"):
        assert live[name] == expected[name]


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrappers_slots_follow_their_parameters(tmp_path, wrap):
    def state(seed, order):
        model = small_model(seed)
        return {"model": model, "opt": wrap(list(model.parameters())[::order])}

    first, second = state(0, 1), state(1, -1)
    for _ in range(3):
        step(*first.values())
    tc.save(tmp_path / "ck", first)
    tc.restore(tmp_path / "ck", second)
    for each in (first, second) * 3:
        step(*each.values())
    assert_same(second["model"].state_dict(), first["model"].state_dict())


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


class Stage(pydantic.BaseModel, frozen=True):
    phase: Phase
    since: datetime.date | None = None


class Plan(pydantic.BaseModel, extra="allow"):
    rate: float = 0.1
    stages: list[Stage] = []
    _visits: int = 0

    @pydantic.field_validator("rate")
    @classmethod
    def halved(cls, rate):
        return rate / 2


@attrs.frozen
class Limits:
    low: int = 0


@attrs.define
class Counters:
    seen: torch.Tensor
    limits: Limits | None = None


def test_pydantic_and_attrs_models(tmp_path):
    plan = Plan(rate=1, stages=[Stage(phase=Phase.DECAY, since="2026-01-02")], note="extra")
    plan._visits = 4
    tc.save(tmp_path / "ck", {"plan": plan, "counters": Counters(torch.ones(2), Limits(3))})
    live = {"plan": Plan(), "counters": Counters(torch.zeros(2))}
    before = dict(live)
    tc.restore(tmp_path / "ck", live)
    assert all(live[name] is before[name] for name in live)
    assert (live["plan"], live["plan"].model_fields_set) == (plan, plan.model_fields_set)
    assert (live["counters"].seen.tolist(), live["counters"].limits) == ([1, 1], Limits(3))


def test_omegaconf_keeps_its_interpolations_and_its_flags(tmp_path):
    def config(rate, layers):
        return OmegaConf.create({"rate": rate, "model": {"rate": "${rate}", "layers": layers}})

    tc.save(tmp_path / "ck", {"config": config(2, [{"width": 3}, "???"])})
    OmegaConf.set_readonly(live := config(1, []), True)
    tc.restore(tmp_path / "ck", {"config": live})
    assert OmegaConf.to_container(live) == OmegaConf.to_container(config(2, [{"width": 3}, "???"]))
    assert OmegaConf.is_readonly(live)
    assert tc.load(tmp_path / "ck")["config"]["model"]["rate"] == "${rate}"


def test_training_arguments_and_configurations(tmp_path):
    def state(number, scheduler):
        options = {"lr_scheduler_type": scheduler, "seed": number, "hub_token": f"secret{number}"}
        return {
            "arguments": transformers.TrainingArguments(str(tmp_path), **options),
            "model": transformers.CLIPConfig(text_config={"hidden_size": 8 * number}, own=number),
            "generation": transformers.GenerationConfig(max_new_tokens=number),
        }

    saved, live = state(1, "cosine"), state(2, "linear")
    tc.save(tmp_path / "ck", saved)
    tc.restore(tmp_path / "ck", live)
    assert {name: it.to_dict() for name, it in live.items()} == {
        name: it.to_dict() for name, it in saved.items()
    }
    assert live["arguments"].lr_scheduler_type is transformers.SchedulerType.COSINE
    assert live["arguments"].hub_token == "secret2"
    assert b"secret" not in (tmp_path / "ck" / "manifest.pb").read_bytes()


def test_metrics_that_the_live_state_lacks_are_reported(tmp_path):
    saved = torchmetrics.MetricTracker(torchmetrics.SumMetric(), maximize=True)
    saved.increment()
    saved.update(1)
    tc.save(tmp_path / "ck", {"tracker": saved})
    live = torchmetrics.MetricTracker(torchmetrics.SumMetric(), maximize=True)
    with pytest.raises(tc.MismatchError, match=r"tracker\.1\.sum_value"):
        tc.restore(tmp_path / "ck", {"tracker": live})


def test_a_llama_is_restored_without_being_initialized(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    tc.save(tmp_path / "ck", saved := transformers.LlamaForCausalLM(config))
    with torch.device("meta"):
        live = transformers.LlamaForCausalLM(config)
    with pytest.raises(tc.MismatchError, match=r"rotary_emb\.inv_freq.*empty_parameters"):
        tc.restore(tmp_path / "ck", live)

    with tc.empty_parameters():
        live = transformers.LlamaForCausalLM(config)
    assert all(it.is_meta for it in live.parameters())
    tc.restore(tmp_path / "ck", live)
    tokens = torch.arange(5)[None]
    assert_same(live(tokens).logits, saved(tokens).logits)


def test_a_quantized_model_is_materialised_from_the_meta_device(tmp_path):
    quantize_(saved := small_model(0).eval(), Int8WeightOnlyConfig())
    with torch.device("meta"):
        quantize_(live := small_model(1).eval(), Int8WeightOnlyConfig())
    tc.save(tmp_path / "ck", saved)
    tc.restore(tmp_path / "ck", live)
    assert_same(live(torch.ones(2, 4)), saved(torch.ones(2, 4)))
    assert type(tc.load(tmp_path / "ck")["0.weight"]) is type(saved[0].weight)
