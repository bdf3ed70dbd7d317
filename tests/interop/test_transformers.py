"""transformers reads what torchcairn writes, and the other way round."""

import pytest
import torch
import transformers

import torchcairn as tc
from helpers import assert_same

TOKENS = torch.arange(12).reshape(2, 6)


def gpt2(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 99, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("shard_size", [None, 20_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_export_gives_the_same_logits(tmp_path, shard_size, dtype):
    model = gpt2(0)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "step": 1}
    tc.save(tmp_path / "ours", state, assets=model.config.save_pretrained)
    out = tmp_path / "theirs"
    report = tc.convert(
        tmp_path / "ours", out, "safetensors", select="model", dtype=dtype, shard_size=shard_size
    )
    assert (report.left_out, report.tied) == ({}, {"lm_head.weight": "transformer.wte.weight"})
    assert (out / "model.safetensors.index.json").exists() == (shard_size is not None)

    loaded, problems = transformers.AutoModelForCausalLM.from_pretrained(
        out, dtype=dtype, output_loading_info=True
    )
    assert not any(problems.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(loaded(TOKENS).logits, model.to(dtype)(TOKENS).logits)


@pytest.mark.parametrize("shard_size", ["1GB", 20_000])
def test_save_pretrained_restores_strictly(tmp_path, shard_size):
    gpt2(0).save_pretrained(tmp_path, max_shard_size=shard_size)
    restored, started = gpt2(1), gpt2(2)
    tc.restore(tmp_path, restored).assert_consumed()
    tc.warm_start(tmp_path, started).status.assert_consumed()
    for model in (restored, started):
        assert_same(model(TOKENS).logits, gpt2(0)(TOKENS).logits)
