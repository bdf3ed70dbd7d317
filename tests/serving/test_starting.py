"""The load format, and what installing the package does to other servers."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers

import object_store
import torchcairn as tc
from serving import (
    FORMAT,
    HERE,
    RefusalError,
    Vllm,
    environment,
    new_model,
    published,
    side_files,
)
from torchcairn.integrations import vllm as integration
from torchcairn.integrations.transformers import Trainer


def options(**given):
    return "--model-loader-extra-config", json.dumps(given, default=str)


def offline(folder, case, *arguments):
    """Runs a function of in_process.py."""
    settings = environment(folder) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [sys.executable, HERE / "in_process.py", case, *arguments]
    result = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_server_that_does_not_use_it_never_loads_the_library(tmp_path):
    offline(tmp_path, "unused", published(new_model(), tmp_path / "model"))


def test_an_update_without_a_pause_leaves_no_stale_cache(tmp_path):
    offline(tmp_path, "unpaused", tmp_path)


def test_the_backend_reads_new_steps_before_it_is_asked(tmp_path):
    offline(tmp_path, "reads_ahead", tmp_path)


def test_steps_that_do_not_make_the_model_are_refused(tmp_path):
    offline(tmp_path, "refusals", tmp_path)


def test_a_plain_directory_of_safetensors(tmp_path):
    model = new_model(tie_word_embeddings=True)
    with Vllm(tmp_path, published(model, tmp_path / "model"), *FORMAT, ranks=2) as server:
        server.check("default", model)
        manager = tc.Manager(tmp_path / "run", {"model": model})
        with pytest.raises(tc.UnsupportedError, match="weight-transfer-config"):
            integration.publish(manager, 1, server.url)
        server.check("default", model)


def test_a_trainers_directory_whose_last_step_is_damaged(tmp_path):
    model, run = new_model(), tmp_path / "run"
    arguments = transformers.TrainingArguments(
        run, max_steps=3, save_steps=1, learning_rate=1e-2, use_cpu=True, report_to=[]
    )
    samples = [dict.fromkeys(("input_ids", "labels"), torch.arange(9))] * 8
    Trainer(model, arguments, train_dataset=samples).train()
    second = transformers.AutoModelForCausalLM.from_pretrained(run / "checkpoint-2")
    (run / "checkpoint-3/model.safetensors").write_bytes(b"")
    with Vllm(tmp_path, run, *FORMAT, "--skip-tokenizer-init") as server:
        assert server.version == "2"
    original = published(new_model(), tmp_path / "original")
    with Vllm(tmp_path, original, *FORMAT, *options(path=run, step=2)) as server:
        server.check(2, second)


def test_each_rank_downloads_only_its_boxes(tmp_path):
    model = new_model()
    assets = side_files(published(model, tmp_path / "original"))
    with tc.Manager(tmp_path / "run", {"policy": model}, assets=assets) as manager:
        manager.save(7)
    with object_store.Server(tmp_path) as store:
        for file in filter(lambda it: it.is_file(), (tmp_path / "run").rglob("*")):
            store.request("PUT", str(file.relative_to(tmp_path)), body=file.read_bytes())
        relay, asked = object_store.Relay(store), []
        pattern = rb"GET \S+\.(?:safetensors|data) .*?range: bytes=(\d+)-(\d+)"
        relay.watch = lambda data: asked.extend(re.findall(pattern, data, re.I | re.S))
        settings = object_store.client_settings(relay.endpoint)
        run = f"s3://{object_store.BUCKET}/run"
        with Vllm(tmp_path, run, *FORMAT, ranks=2, settings=settings) as server:
            server.check(7, model)
            assert server.ask("v1/models")["data"][0]["id"] == run
    size = sum(it.nbytes for it in model.parameters())
    assert size <= sum(int(last) - int(first) + 1 for first, last in asked) < 1.15 * size


def test_a_run_without_a_configuration_is_refused(tmp_path):
    tc.save(tmp_path / "step", {"model": new_model()})
    with pytest.raises(RefusalError, match=r"has no asset 'config\.json'"):
        Vllm(tmp_path, tmp_path / "step", *FORMAT).started()
