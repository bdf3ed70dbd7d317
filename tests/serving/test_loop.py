"""The example of the whole loop: FSDP2 on two ranks, deltas, MinIO, and vLLM on two ranks."""

import contextlib
import functools
import http.client
import subprocess
import sys
import threading
import time

import pytest
import torch

import object_store
from serving import (
    BACKEND,
    FORMAT,
    HERE,
    ON_CPU,
    ROOT,
    Job,
    RefusalError,
    Vllm,
    answer_of,
    environment,
    judge,
    new_model,
    published,
)

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
SERVER_DEATHS = (16, 35)


def test_the_script_runs_it_all(tmp_path):
    model = published(new_model(), tmp_path / "model")
    ports = {f"{it}_PORT": str(object_store.free_port()) for it in ("STORE", "SERVER")}
    command = [ROOT / "examples/policy_loop.sh", model, "3", *ON_CPU]
    with Job(command, environment(tmp_path) | ports, tmp_path / "log") as job:
        assert job.process.wait(600) == 0, job.log.read_text()
    assert "step 3: policy 3 has earned" in job.log.read_text()


class Client(threading.Thread):
    """Asks all the time, also in the middle of updates."""

    def __init__(self, url):
        super().__init__(daemon=True)
        self.url, self.answers, self.done = url, [], threading.Event()

    def run(self):
        while not self.done.wait(0.01):
            with contextlib.suppress(OSError, RefusalError, http.client.HTTPException):
                answer = answer_of(self.url, 24)
                if answer["finish_reason"] == "length":
                    self.answers.append(answer)


def test_every_answer_is_that_of_the_step_that_the_server_reports(tmp_path):
    def versions(outcome):
        return sorted(int(it.stem) for it in tmp_path.glob(f"*.{outcome}"))

    original, port = published(new_model(), tmp_path / "model"), object_store.free_port()
    client, place = Client(f"http://127.0.0.1:{port}"), f"s3://{object_store.BUCKET}"
    with contextlib.ExitStack() as running:
        store = running.enter_context(object_store.Server(tmp_path))
        access = object_store.client_settings(store.endpoint)

        def new_trainer():
            command = [*TORCHRUN, HERE / "troubled_trainer.py", original, place, client.url]
            job = Job([*command, "--steps=1000"], environment(tmp_path) | access, tmp_path / "log")
            return running.enter_context(job)

        def new_server():
            arguments = tmp_path, f"{place}/policy", *FORMAT, *BACKEND
            return running.enter_context(Vllm(*arguments, ranks=2, port=port, settings=access))

        trainer, server, end = new_trainer(), None, time.monotonic() + 1500
        trainer_deaths, server_deaths = 0, list(SERVER_DEATHS)
        client.start()
        while len(updated := versions("updated")) < 50:
            assert time.monotonic() < end, trainer.log.read_text()
            assert trainer_deaths <= 5, trainer.log.read_text()
            if server is None and "policy/1/manifest.pb" in store.keys("policy/1/"):
                server = new_server()
            elif trainer.process.poll() is not None:
                trainer, trainer_deaths = new_trainer(), trainer_deaths + 1
            elif server_deaths and updated and updated[-1] >= server_deaths[0]:
                server.kill()
                server_deaths.pop(0)
                server = new_server()
            elif len(updated) >= 47 and trainer_deaths == 4:
                trainer.kill()
            time.sleep(0.02)
        client.done.set()
        client.join()
        listing = ["torchcairn", "ls", f"{place}/policy"]
        steps = subprocess.check_output(listing, env=environment(tmp_path) | access, text=True)

    @functools.lru_cache(4)
    def model_of(version):
        model = new_model()
        model.load_state_dict(torch.load(tmp_path / f"{version}.pt"))
        return model

    for answer in client.answers:
        judge(answer, model_of)
    served = {int(it["version"]) for answer in client.answers for it in answer["weight_versions"]}
    print(
        f"{len(client.answers)} answers of {len(served)} versions. Refused: {versions('refused')}"
    )
    assert (trainer_deaths, server_deaths) == (5, [])
    assert len(served) >= 45
    assert len(versions("refused")) >= 4
    assert not served & {5, 13, 14, 30, 44}
    assert "delta from" in steps
    with pytest.raises(AssertionError):  # The judge tells one version from the next.
        judge(client.answers[-1], lambda version: model_of(int(version) - 1))
