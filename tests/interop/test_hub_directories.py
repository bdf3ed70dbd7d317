"""Directories that Hugging Face's libraries write and read themselves."""

import accelerate
import diffusers
import huggingface_hub
import peft
import pytest
import sentence_transformers
import torch
import torch.distributed.checkpoint as dcp
import transformers
from published import published
from test_transformers import TOKENS, gpt2
from torch.distributed.checkpoint._extension import ZStandard

import torchcairn as tc
from helpers import assert_same, small_model, train


def assert_same_weights(first, second):
    assert_same(dict(first.state_dict()), dict(second.state_dict()))


def there_and_back(folder, **options):
    native, back = (folder.with_name(f"{folder.name}-{it}") for it in ("native", "back"))
    tc.convert(folder, native)
    assert tc.convert(native, back, "safetensors", **options).left_out == {}
    return back


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gpt2", transformers.GPT2LMHeadModel),
        ("gpt2", transformers.GPT2Model),
        ("bert-base-uncased", transformers.BertForPreTraining),
        ("vit-base-patch16-224", transformers.ViTForImageClassification),
    ],
)
def test_a_published_model_restores_strictly(name, kind):
    expected = kind.from_pretrained(published(name))
    tc.restore(published(name), live := kind(expected.config))
    assert_same_weights(live, expected)


def test_names_on_disk_also_hold_after_a_conversion_and_for_a_warm_start(tmp_path):
    tc.convert(published("bert-base-uncased"), tmp_path / "native")
    expected = transformers.BertModel.from_pretrained(published("bert-base-uncased"))
    live = transformers.BertForSequenceClassification(expected.config)
    status = tc.warm_start(tmp_path / "native", live).status
    assert status.missing == ["classifier.bias", "classifier.weight"]
    assert_same_weights(live.bert, expected)


def test_variants_and_pickled_shards(tmp_path):
    gpt2(0).half().save_pretrained(tmp_path / "variant", variant="fp16", max_shard_size="20KB")
    tc.restore(tmp_path / "variant", live := gpt2(1).half())
    assert_same_weights(live, gpt2(0).half())
    assert_same_weights(type(live).from_pretrained(there_and_back(tmp_path / "variant")), live)
    (pickled := tmp_path / "pickled").mkdir()
    huggingface_hub.save_torch_model(
        gpt2(2), pickled, safe_serialization=False, max_shard_size=20_000
    )
    tc.restore(pickled, live := gpt2(1))
    assert_same_weights(live, gpt2(2))


def test_an_export_is_loaded_in_its_own_dtype(tmp_path):
    tc.save(tmp_path / "ours", {"model": (model := gpt2(0))}, assets=model.config.save_pretrained)
    tc.export(tmp_path / "ours", tmp_path / "out", dtype=torch.bfloat16)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_weights(loaded, model.bfloat16())


def test_a_trainers_checkpoint_restores_and_resumes_after_a_round_trip(tmp_path):
    def trainer(seed):
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1}
        arguments = transformers.TrainingArguments(tmp_path / str(seed), use_cpu=True, **options)
        data = [{"input_ids": it, "labels": it} for it in TOKENS]
        return transformers.Trainer(gpt2(seed), arguments, train_dataset=data)

    (first := trainer(0)).train()
    (live := trainer(1)).create_optimizer_and_scheduler(4)
    state = {"model": live.model, "optimizer": live.optimizer, "scheduler": live.lr_scheduler}
    tc.restore(tmp_path / "0/checkpoint-4", state)
    assert_same_weights(live.model, first.model)
    assert_same(live.optimizer.state_dict(), first.optimizer.state_dict())
    assert live.lr_scheduler.last_epoch == 4

    (second := trainer(2)).train(str(there_and_back(tmp_path / "0/checkpoint-2")))
    assert_same_weights(second.model, first.model)
    tc.export(tmp_path / "0/checkpoint-4", tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.pt*"))


def test_accelerates_state(tmp_path):
    def prepared(seed):
        model, accelerator = small_model(seed), accelerate.Accelerator(cpu=True)
        return accelerator, *accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    accelerator, model, optimizer = prepared(0)
    train(model, optimizer, range(2))
    accelerator.save_state(tmp_path / "state")
    _, *restored = prepared(1)
    tc.restore(tmp_path / "state", dict(zip(("model", "optimizer"), restored, strict=True)))
    other, *loaded = prepared(2)
    other.load_state(there_and_back(tmp_path / "state"))
    for live_model, live_optimizer in (restored, loaded):
        assert_same_weights(live_model, model)
        assert_same(live_optimizer.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("more", [{}, {"use_dora": True, "modules_to_save": ["ln_f"]}])
def test_an_adapter(tmp_path, more):
    def adapted(seed, name):
        config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, **more)
        model = peft.get_peft_model(gpt2(0), config, name).eval()
        torch.manual_seed(seed)
        for parameter in filter(lambda it: it.requires_grad, model.parameters()):
            torch.nn.init.normal_(parameter)
        return model

    (saved := adapted(0, "default")).save_pretrained(tmp_path / "adapter")
    tc.restore(tmp_path / "adapter", live := adapted(1, "other"))
    back = there_and_back(tmp_path / "adapter", shard_size=10)
    for model in (live, peft.PeftModel.from_pretrained(gpt2(0), back)):
        assert_same(model(TOKENS).logits, saved(TOKENS).logits)

    tc.save(tmp_path / "whole", saved, assets=saved.peft_config["default"].save_pretrained)
    with pytest.raises(tc.InvalidArgumentError, match="get_peft_model_state_dict"):
        tc.export(tmp_path / "whole", tmp_path / "out")


def test_a_tuned_prompt(tmp_path):
    def adapted(seed):
        base, config = gpt2(0), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        torch.manual_seed(seed)
        return peft.get_peft_model(base, config).eval()

    (saved := adapted(0)).save_pretrained(tmp_path)
    tc.restore(tmp_path, live := adapted(1))
    assert_same(live(TOKENS).logits, saved(TOKENS).logits)


def test_an_adapter_that_transformers_has_added_and_one_beside_its_base(tmp_path):
    def adapted(seed):
        model = gpt2(0)
        torch.manual_seed(seed)
        options = {"fan_in_fan_out": True, "init_lora_weights": False}
        model.add_adapter(peft.LoraConfig(target_modules=["c_attn"], **options))
        return model.eval()

    (saved := adapted(0)).save_pretrained(tmp_path / "both")
    tc.restore(tmp_path / "both", live := adapted(1))
    gpt2(0).save_pretrained(tmp_path / "both")
    assert tc.export(tmp_path / "both", tmp_path / "out").left_out == {}
    for model in (live, type(saved).from_pretrained(tmp_path / "out")):
        assert_same(model(TOKENS).logits, saved(TOKENS).logits)


def unet(seed):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(
        block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks
    )


@pytest.mark.parametrize("shard_size", [None, 10_000])
def test_a_diffusers_pipeline_and_its_model(tmp_path, shard_size):
    diffusers.DDPMPipeline(unet(0), diffusers.DDPMScheduler(7)).save_pretrained(tmp_path / "pipe")
    tc.restore(tmp_path / "pipe", {"unet": (live := unet(1))})
    tc.export(tmp_path / "pipe", tmp_path / "exported")
    assert tc.diff(tmp_path / "pipe", tmp_path / "exported").equal
    pipe = diffusers.DDPMPipeline.from_pretrained(
        there_and_back(tmp_path / "pipe", shard_size=shard_size)
    )
    assert pipe.scheduler.config.num_train_timesteps == 7
    tc.export(tmp_path / "pipe", tmp_path / "one", select="unet")
    folders = tmp_path / "one", there_and_back(tmp_path / "pipe/unet", shard_size=shard_size)
    for model in (live, pipe.unet, *map(diffusers.UNet2DModel.from_pretrained, folders)):
        assert_same_weights(model, unet(0))


@pytest.mark.parametrize("has_dense", [False, True])
def test_a_sentence_model(tmp_path, has_dense):
    def model():
        made = sentence_transformers.SentenceTransformer(str(published("all-MiniLM-L6-v2")))
        if has_dense:
            made.append(sentence_transformers.models.Dense(384, 8))
        return made

    saved, live = model(), model()
    saved.save(str(tmp_path / "saved"), create_model_card=False)
    for parameter in live.parameters():
        parameter.data.zero_()
    tc.restore(tmp_path / "saved" if has_dense else published("all-MiniLM-L6-v2"), live)
    loaded = sentence_transformers.SentenceTransformer(str(there_and_back(tmp_path / "saved")))
    for each in (live, loaded):
        assert_same(*(it.encode("A cairn", convert_to_tensor=True) for it in (each, saved)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_compressed_dcp(tmp_path):
    state = {"w": torch.randn(9, 3).T, "epoch": 2}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, _extensions=[ZStandard()]))
    assert_same(tc.load(tmp_path), state)


def test_the_old_names_of_diffusers_attention(tmp_path):
    def autoencoder():
        return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)

    weights = (saved := autoencoder()).state_dict()
    for new, old in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        weights = {name.replace(new, old): it for name, it in weights.items()}
    torch.save(weights, tmp_path / "vae.bin")
    tc.restore(tmp_path / "vae.bin", live := autoencoder())
    assert_same_weights(live, saved)
