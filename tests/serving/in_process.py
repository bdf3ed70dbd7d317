"""Cases for vLLM's class LLM, each of which needs a process of its own."""

import importlib.metadata
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from vllm import LLM, SamplingParams

from serving import PROMPT, judge, new_model, nudge, published

BACKEND = {"weight_transfer_config": {"backend": "torchcairn"}}


def new_engine(model, **options):
    on_cpu = {"enforce_eager": True, "max_model_len": 256, "kv_cache_memory_bytes": 1 << 26}
    return LLM(str(model), dtype="float32", **on_cpu, **options)


def check(engine, version, model):
    wishes = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    output = engine.generate({"prompt_token_ids": PROMPT}, wishes)[0].outputs[0]
    chances = [it.logprob for token in output.logprobs for it in token.values()]
    spans = [vars(it) for it in output.weight_versions]
    assert [it["version"] for it in spans] == [str(version)]
    answer = {"token_ids": output.token_ids, "logprobs": {"token_logprobs": chances}}
    judge(answer | {"weight_versions": spans}, lambda _: model)


def update(engine, **update):
    engine.start_weight_update()
    engine.update_weights({"update_info": update})
    engine.finish_weight_update()


def package():
    return importlib.import_module("torchcairn")


def unused(model):
    check(new_engine(model), "default", new_model())
    assert "_torchcairn_vllm" in sys.modules
    assert "torchcairn" not in sys.modules
    (point,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="torchcairn")
    assert point.load() is importlib.import_module("torchcairn.integrations.vllm").register


def unpaused(folder):
    model = new_model()
    engine = new_engine(published(model, folder / "original"), load_format="dummy", **BACKEND)
    with package().Manager(folder / "run", {"model": model}, background=False) as manager:
        for step in (1, 2):
            nudge(model)
            manager.save(step)
            update(engine, path=str(folder / "run"), step=step)
            check(engine, step, model)


def reads_ahead(folder):
    model, run = new_model(), folder / "run"
    engine = new_engine(published(model, folder / "original"), **BACKEND)
    engine.init_weight_transfer_engine({"init_info": {"path": str(run)}})
    nudge(model)
    with package().Manager(run, {"model": model}) as manager:
        manager.save(1)
    size, before, end = sum(it.nbytes for it in model.parameters()), bytes_read(), time.time() + 60
    while bytes_read() - before < size and time.time() < end:
        time.sleep(0.1)
    check(engine, "default", new_model())
    for file in (run / "1").glob("*.safetensors"):
        file.unlink()
    update(engine, step=1)
    check(engine, 1, model)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def refusals(folder):
    tc, model = package(), new_model()
    untied = published(model, folder / "untied")
    tied = published(new_model(tie_word_embeddings=True), folder / "tied")

    def refused(original, state, text, **options):
        shutil.rmtree(folder / "step", ignore_errors=True)
        tc.save(folder / "step", state)
        options = {"path": str(folder / "step"), **options}
        with pytest.raises(tc.CheckpointError, match=text):
            new_engine(original, load_format="torchcairn", model_loader_extra_config=options)

    without_keys = {
        name: it for name, it in model.state_dict().items() if "1.self_attn.k_p" not in name
    }
    refused(untied, {"model": without_keys}, "does not fill the server's .*1.self_attn.qkv_proj")
    refused(untied, {"model": new_model(num_hidden_layers=1)}, "does not fill .*layers.1")
    refused(tied, {"model": model}, "ties its head")
    refused(untied, {"model": model}, "not 'stpe'", stpe=3)
    both = {"actor": model, "critic": torch.nn.Linear(2, 2)}
    tc.save(folder / "both", both)
    options = {"path": str(folder / "both"), "select": "actor"}
    check(
        new_engine(untied, load_format="torchcairn", model_loader_extra_config=options),
        "default",
        model,
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
