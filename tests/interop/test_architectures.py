"""Many architectures go in as from_pretrained has them, and out as save_pretrained does."""

import copy
import logging

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from architectures import tiny
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard

import torchcairn as tc
from command import run
from helpers import assert_same
from ranks import run_ranks

NAMES = [
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "Phi3ForCausalLM",
    "GPT2LMHeadModel",
    "GPTNeoXForCausalLM",
    "OPTForCausalLM",
    "FalconForCausalLM",
    "BloomForCausalLM",
    "Olmo2ForCausalLM",
    "CohereForCausalLM",
    "MambaForCausalLM",
    "Starcoder2ForCausalLM",
    "T5ForConditionalGeneration",
    "BartForConditionalGeneration",
    "BertForMaskedLM",
    "RobertaForSequenceClassification",
    "DistilBertModel",
    "ViTForImageClassification",
    "CLIPModel",
    "SiglipModel",
    "WhisperForConditionalGeneration",
    "ElectraForPreTraining",
    "MixtralForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3MoeForCausalLM",
    "DeepseekV3ForCausalLM",
    "OlmoeForCausalLM",
    "PhimoeForCausalLM",
    "Glm4MoeForCausalLM",
    "GptOssForCausalLM",
    "JambaForCausalLM",
    "GraniteMoeForCausalLM",
    "Qwen3NextForCausalLM",
    "MiniMaxForCausalLM",
    "Ernie4_5_MoeForCausalLM",
    "LlavaForConditionalGeneration",
    "LlavaNextForConditionalGeneration",
    "Gemma3ForConditionalGeneration",
    "PaliGemmaForConditionalGeneration",
    "Qwen2VLForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "Mistral3ForConditionalGeneration",
    "InternVLForConditionalGeneration",
    "Idefics3ForConditionalGeneration",
    "AyaVisionForConditionalGeneration",
]


def assert_same_tensors(first, second):
    assert_same(dict(sorted(first.items())), dict(sorted(second.items())))


def assert_same_file(first, second):
    assert_same_tensors(*(load_file(it / "model.safetensors") for it in (first, second)))


@pytest.mark.parametrize("name", NAMES)
def test_both_directions(tmp_path, caplog, name):
    model, published = tiny(name), tmp_path / "published"
    tiny(name).save_pretrained(published)
    for read, dtype in [(tc.warm_start, torch.float64), (tc.restore, torch.float32)]:
        with caplog.at_level(logging.WARNING, "torchcairn"):
            read(published, live := tiny(name, 1).to(dtype))
        expected = type(model).from_pretrained(published).to(dtype)
        assert_same_tensors(live.state_dict(), expected.state_dict())
    assert not [it for it in caplog.records if it.name == "torchcairn"]

    tc.save(tmp_path / "step", {"model": model}, assets=model.config.save_pretrained)
    tc.export(tmp_path / "step", tmp_path / "out")
    assert_same_file(tmp_path / "out", published)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").architectures == [name]
    for dtype in ("bfloat16", "float16"):
        type(model).from_pretrained(published, dtype=dtype).save_pretrained(tmp_path / dtype)
        run("export", tmp_path / "step", tmp_path / f"out-{dtype}", "--dtype", dtype)
        assert_same_file(tmp_path / f"out-{dtype}", tmp_path / dtype)
        assert transformers.AutoConfig.from_pretrained(tmp_path / f"out-{dtype}").dtype == getattr(
            torch, dtype
        )


@pytest.mark.parametrize(
    "name", ["Kimi_K25ForConditionalGeneration", "InklingForConditionalGeneration"]
)
def test_what_takes_more_than_cuts_and_joins_is_refused_by_name(tmp_path, name):
    (model := tiny(name)).save_pretrained(tmp_path / "published")
    with pytest.raises(tc.MismatchError, match=r"cannot make 'model\..*from_pretrained"):
        tc.warm_start(tmp_path / "published", model)
    tc.save(tmp_path / "step", {"model": model})
    with pytest.raises(tc.UnsupportedError, match=r"'model'.*save_pretrained"):
        tc.export(tmp_path / "step", tmp_path / "out")


def test_a_missing_expert_is_no_new_head(tmp_path):
    (model := tiny("MixtralForCausalLM")).save_pretrained(tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file({key: it for key, it in weights.items() if ".experts.3." not in key}, file)
    with pytest.raises(tc.MismatchError, match="experts"):
        tc.warm_start(tmp_path, model)


def test_published_names_below_a_key_of_a_pickle(tmp_path):
    (model := tiny("MixtralForCausalLM")).save_pretrained(tmp_path)
    torch.save({"epoch": 1, "model": load_file(tmp_path / "model.safetensors")}, tmp_path / "a.pt")
    tc.warm_start(tmp_path / "a.pt", first := tiny("MixtralForCausalLM", 1))
    tc.restore(tmp_path / "a.pt", {"epoch": 0, "model": (second := tiny("MixtralForCausalLM", 1))})
    for live in (first, second):
        assert_same_tensors(live.state_dict(), model.state_dict())


def in_and_out_of_shards(_rank, folder):
    model = fully_shard(
        tiny("Qwen3VLMoeForConditionalGeneration", 1), mesh=dist.init_device_mesh("cpu", (3,))
    )
    tc.restore(folder / "published", model, group=dist.group.WORLD)
    tc.save(folder / "step", {"model": model}, group=dist.group.WORLD)


def test_stacked_and_transposed_experts_go_through_shards(tmp_path):
    tiny("Qwen3VLMoeForConditionalGeneration").save_pretrained(tmp_path / "published")
    run_ranks(3, in_and_out_of_shards, tmp_path)
    tc.export(tmp_path / "step", tmp_path / "out")
    assert_same_file(tmp_path / "out", tmp_path / "published")


def test_the_record_survives_a_wrapper_an_average_a_trim_and_store_as(tmp_path):
    (model := tiny("DeepseekV3ForCausalLM")).save_pretrained(tmp_path / "published")
    expected = type(model).from_pretrained(tmp_path / "published", dtype=torch.bfloat16)
    expected.save_pretrained(tmp_path / "expected")
    state = {"task": torch.nn.ModuleDict({"net": torch.compile(model)}), "epoch": 1}
    options = {"assets": model.config.save_pretrained, "store_as": {"": torch.bfloat16}}
    tc.save(tmp_path / "step", state, **options)
    tc.trim(tmp_path / "step", exclude="epoch")
    tc.average([tmp_path / "step"] * 2, tmp_path / "mean", dtype=torch.bfloat16)
    tc.export(tmp_path / "mean", tmp_path / "out")
    assert_same_file(tmp_path / "out", tmp_path / "expected")


def test_the_options_of_an_export_speak_of_the_models_own_names(tmp_path):
    tc.save(tmp_path / "step", {"model": tiny("LlavaForConditionalGeneration")})
    tc.export(tmp_path / "step", tmp_path / "text", exclude="model.vision_tower")
    assert {it.split(".")[0] for it in tc.load(tmp_path / "text")} == {
        "language_model",
        "multi_modal_projector",
    }
    tc.export(tmp_path / "step", tmp_path / "own", rename={"lm_head": "head"})
    assert {it.split(".")[0] for it in tc.load(tmp_path / "own")} == {"model", "head"}


@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "MixtralForCausalLM", "LlavaForConditionalGeneration"]
)
def test_an_adapter_fills_its_model_without_warnings(tmp_path, caplog, name):
    config = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    trained, live = (peft.get_peft_model(tiny(name), copy.deepcopy(config)) for _ in range(2))
    for parameter in trained.parameters():
        parameter.data += parameter.requires_grad
    trained.save_pretrained(tmp_path)
    with caplog.at_level(logging.WARNING, "torchcairn"):
        assert tc.warm_start(tmp_path, live).status.missing == []
    assert not [it for it in caplog.records if it.name == "torchcairn"]
    assert_same_tensors(live.state_dict(), trained.state_dict())


def test_an_adapter_of_another_scale_is_refused(tmp_path):
    models = {}
    for alpha in (2, 32):
        config = peft.LoraConfig(target_modules=["q_proj"], lora_alpha=alpha)
        models[alpha] = peft.get_peft_model(tiny("LlamaForCausalLM"), config)
        models[alpha].save_pretrained(tmp_path / str(alpha))
    with pytest.raises(tc.MismatchError, match="lora_alpha=2, but the live one has 32"):
        tc.restore(tmp_path / "2", models[32])
    with pytest.raises(tc.MismatchError, match="scaled differently"):
        tc.average([tmp_path / "2", tmp_path / "32"], tmp_path / "mean")


def test_a_base_model_goes_under_adapters_and_is_not_exported_from_there(tmp_path):
    (base := tiny("LlamaForCausalLM")).save_pretrained(tmp_path / "base")
    (live := tiny("LlamaForCausalLM", 1)).add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert all("lora_" in it for it in tc.warm_start(tmp_path / "base", live).status.missing)
    assert_same(
        live.model.layers[0].self_attn.q_proj.weight, base.model.layers[0].self_attn.q_proj.weight
    )
    tc.save(tmp_path / "step", {"model": live}, assets=live.config.save_pretrained)
    with pytest.raises(tc.InvalidArgumentError, match="under an adapter"):
        tc.export(tmp_path / "step", tmp_path / "out")


def test_a_wrapper_with_a_head_is_not_exported_as_its_inner_model(tmp_path):
    model = torch.nn.ModuleDict({"net": tiny("LlamaForCausalLM"), "head": torch.nn.Linear(2, 2)})
    model.net.config.architectures = ["Stale"]
    tc.save(tmp_path / "step", {"model": model}, assets=model.net.config.save_pretrained)
    with pytest.raises(tc.InvalidArgumentError, match=r"select='model\.net'"):
        tc.export(tmp_path / "step", tmp_path / "out")
    tc.export(tmp_path / "step", tmp_path / "out", select="model.net")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").architectures == [
        "LlamaForCausalLM"
    ]
    tc.warm_start(tmp_path / "step", live := tiny("LlamaModel", 1), select="model.net")
    assert_same_tensors(live.state_dict(), model.net.model.state_dict())
