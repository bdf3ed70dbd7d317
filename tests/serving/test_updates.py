"""Servers that take a trainer's steps."""

import json
import shutil
import urllib.request

import pytest
import torch

import torchcairn as tc
from helpers import data_files
from object_store import free_port
from serving import (
    BACKEND,
    FORMAT,
    RefusalError,
    Vllm,
    answer_of,
    as_stored,
    judge,
    new_model,
    nudge,
    published,
    side_files,
)
from torchcairn.integrations.vllm import publish


class Trainer:
    def __init__(self, folder, model, **options):
        self.model, self.run, self.step = model, folder / "run", 0
        self.original = published(model, folder / "original")
        options = {"deltas": True, "store_as": {"model": torch.bfloat16}} | options
        assets = side_files(self.original)
        self.manager = tc.Manager(self.run, {"model": model}, assets=assets, **options)

    def save(self):
        nudge(self.model)
        self.step += 1
        self.manager.save(self.step)
        self.manager.wait()
        return self.step

    def feed(self, server, steps=1, **options):
        for _ in range(steps):
            nudge(self.model)
            self.step += 1
            assert publish(self.manager, self.step, server.url, **options).updated == [server.url]
            server.check(self.step, as_stored(self.model))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    trainer = Trainer(folder, new_model())
    for _ in range(3):
        trainer.save()
    with Vllm(folder, trainer.run, *FORMAT, *BACKEND, ranks=2) as server:
        server.check(3, as_stored(trainer.model))
        yield trainer, server


def test_each_step_answers_and_not_the_prefix_cache(pair):
    trainer, server = pair
    for in_flight in ("keep", "wait", "abort"):
        trainer.feed(server, in_flight=in_flight)
    before = as_stored(trainer.model)
    trainer.feed(server)
    with pytest.raises(AssertionError):
        judge(answer_of(server.url), lambda _: before)


def test_a_step_needs_nothing_but_its_delta(pair):
    trainer, server = pair
    trainer.feed(server, 2)
    step = trainer.save()
    bases = [file for it in range(1, step) for file in data_files(trainer.run / str(it))]
    for file in bases:
        file.rename(f"{file}.away")
    server.update(path=str(trainer.run), step=step)
    server.check(step, as_stored(trainer.model))
    for file in bases:
        file.with_name(f"{file.name}.away").rename(file)


@pytest.mark.parametrize("is_raw", [False, True])
def test_the_old_weights_serve_after_a_bad_step(pair, tmp_path, is_raw):
    trainer, server = pair
    trainer.feed(server)
    model = new_model()
    manager = tc.Manager(tmp_path, {"model": model}, background=False)

    def refused(step, error, text):
        manager.save(step)
        with pytest.raises(RefusalError if is_raw else error, match=text):
            server.update(path=str(tmp_path), step=step) if is_raw else publish(
                manager, step, server.url
            )
        server.check(trainer.step, as_stored(trainer.model))

    manager.save(1)
    last_row = model.lm_head.weight[-1].detach().numpy().tobytes()
    for file in data_files(tmp_path / "1"):
        file.write_bytes(file.read_bytes().replace(last_row, bytes(len(last_row))))
    refused(1, tc.CorruptionError, "rank 1.*lm_head")

    manager.save(2)
    shutil.rmtree(tmp_path / "2")
    refused(2, tc.NotFoundError, "no step 2")

    manager.save(3)
    model.model.norm.weight.data[0] = torch.nan
    refused(4, tc.DivergenceError, "NaN")

    manager.state = {"model": new_model(num_hidden_layers=1)}
    refused(5, tc.MismatchError, "it lacks .*layers.1")
    manager.state = {"model": new_model(num_hidden_layers=3)}
    refused(6, tc.MismatchError, "no use for .*layers.2")
    with pytest.raises(RefusalError, match="passed over"):
        server.update(path=str(tmp_path), step="latest")
    server.check(trainer.step, as_stored(trainer.model))
    trainer.feed(server)


def test_it_goes_back_and_takes_other_formats(pair):
    trainer, server = pair
    trainer.feed(server)
    earlier = as_stored(trainer.model)
    trainer.feed(server)
    server.update(step=trainer.step - 1)
    server.check(trainer.step - 1, earlier)
    server.update(path=str(trainer.run / str(trainer.step)))
    server.check(trainer.step, as_stored(trainer.model))
    for model in (new_model(), trainer.model):
        server.update(path=str(published(model, trainer.original)))
        server.check("default", model)


@pytest.mark.parametrize("requests", [1, 2, 3])
def test_a_trainer_takes_over_from_one_that_died_in_the_pause(pair, requests):
    trainer, server = pair
    update = {"update_info": {"path": str(trainer.run), "step": trainer.save()}}
    for endpoint in ["pause?mode=keep", "start_weight_update", "update_weights"][:requests]:
        server.ask(endpoint, update)
    assert (server.version == str(trainer.step)) == (requests == 3)
    trainer.feed(server)


def test_an_update_that_was_left_open_is_ended(pair):
    trainer, server = pair
    server.ask("start_weight_update", {})
    trainer.feed(server, path=trainer.run)
    assert publish(trainer.manager, trainer.step, server.url + "/v1").updated


def test_a_server_that_sleeps_is_left_so(pair):
    trainer, server = pair
    server.ask("sleep?level=1", {})
    with pytest.raises(tc.UnsupportedError, match="asleep"):
        publish(trainer.manager, trainer.save(), server.url)
    assert server.ask("is_paused")["is_paused"]
    server.ask("wake_up", {})
    trainer.feed(server)


def test_a_pause_that_takes_too_long_is_ended(pair):
    trainer, server = pair
    request = {"prompt": [5], "max_tokens": 250, "n": 32, "ignore_eos": True, "stream": True}
    with urllib.request.urlopen(
        urllib.request.Request(
            f"{server.url}/v1/completions",
            json.dumps(request).encode(),
            {"Content-Type": "application/json"},
        )
    ) as answer:
        answer.readline()
        with pytest.raises(tc.StorageError, match="may go on with the old step"):
            publish(trainer.manager, trainer.save(), server.url, in_flight="wait", timeout=2)
        assert not server.ask("is_paused")["is_paused"]
    trainer.feed(server)


@pytest.mark.parametrize("url", ["127.0.0.1:80", "http://127.0.0.1:abc", "http://", None])
def test_what_is_no_server_is_refused_before_the_save(tmp_path, url):
    manager = tc.Manager(tmp_path, {"model": new_model()})
    with pytest.raises(tc.InvalidArgumentError, match="a server is like"):
        publish(manager, 1, [url])
    assert manager.latest_step() is None


def test_weights_that_would_give_nan_are_refused(tmp_path):
    trainer = Trainer(tmp_path, new_model())
    trainer.save()
    with Vllm(tmp_path, trainer.run, *FORMAT, *BACKEND, dtype="float16") as server:
        trainer.model.model.norm.weight.data[0] = 1e6
        with pytest.raises(tc.UnsupportedError, match=r"norm.* too large for float16"):
            publish(trainer.manager, 2, server.url)
        trainer.model.model.norm.weight.data[0] = torch.nan
        with pytest.raises(tc.DivergenceError, match="norm"):
            publish(tc.Manager(tmp_path / "new", {"model": trainer.model}), 3, server.url)
        assert server.version == "1"


def test_a_server_that_takes_adapters(tmp_path):
    trainer = Trainer(tmp_path, new_model())
    trainer.save()
    with Vllm(tmp_path, trainer.run, *FORMAT, *BACKEND, "--enable-lora") as server:
        trainer.feed(server, 2)


def test_a_server_that_is_down_stops_no_other(pair, caplog):
    trainer, server = pair
    down = f"http://127.0.0.1:{free_port()}"
    result = publish(trainer.manager, trainer.save(), [down, server.url])
    assert (result.updated, list(result.down)) == ([server.url], [down])
    assert down in caplog.text
    server.check(trainer.step, as_stored(trainer.model))


def test_a_server_of_the_transformers_backend_joins_late_from_the_original(tmp_path):
    trainer = Trainer(tmp_path, new_model("llama", tie_word_embeddings=True))
    with Vllm(tmp_path, trainer.original, *BACKEND, "--model-impl=transformers", ranks=2) as server:
        server.check("default", trainer.model)
        for _ in range(3):
            trainer.save()
        trainer.feed(server, 3)
        served = as_stored(trainer.model)
        trainer.manager.state = {"model": new_model("llama", tie_word_embeddings=False)}
        with pytest.raises(tc.MismatchError, match="lm_head"):
            publish(trainer.manager, trainer.step + 1, server.url)
        server.check(trainer.step, served)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_experts_get_their_published_names(tmp_path, kind, settings):
    trainer = Trainer(tmp_path, new_model(kind, **settings))
    trainer.save()
    with Vllm(tmp_path, trainer.run, *FORMAT, *BACKEND, ranks=2) as server:
        server.check(1, as_stored(trainer.model))
        trainer.feed(server, 3)


def test_what_cannot_be_planned_goes_through_the_models_own_loading(tmp_path):
    trainer = Trainer(tmp_path, new_model())
    trainer.save()
    settings = {"VLLM_RELOAD_MODE": "layerwise"}
    with Vllm(tmp_path, trainer.run, *FORMAT, *BACKEND, ranks=2, settings=settings) as server:
        server.check(1, as_stored(trainer.model))
        trainer.feed(server, 3)
