"""Real servers of vLLM on a CPU, small models for them, and transformers as the judge."""

import contextlib
import copy
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import tokenizers
import tomllib
import torch
import transformers

from object_store import free_port, is_inherited

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
VOCABULARY = 16384
PROMPT = list(range(5, 150))  # Longer than a block of the prefix cache.
BACKEND = ("--weight-transfer-config", '{"backend": "torchcairn"}')
FORMAT = ("--load-format", "torchcairn")
ON_CPU = ("--enforce-eager", "--max-model-len=256", f"--kv-cache-memory-bytes={1 << 26}")


def environment(folder, *, has_plugin=True):
    """With the package's own entry point, and those that let vLLM run without its kernels."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    general = points["vllm.general_plugins"] if has_plugin else {}
    general["torch_only"] = "torch_only_kernels:install"
    record = Path(folder, f"plugins-{has_plugin}", "plugins-1.dist-info")
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\ntorch_only = torch_only_kernels:platform\n"
        "[vllm.general_plugins]\n" + "".join(f"{name} = {it}\n" for name, it in general.items())
    )
    paths = [record.parent, HERE, ROOT / "tests/python/support", os.environ["PYTHONPATH"]]
    return {name: it for name, it in os.environ.items() if is_inherited(name)} | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONDONTWRITEBYTECODE": "",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "VLLM_HOST_IP": "127.0.0.1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CACHE_ROOT": str(Path(folder, "cache")),
        "VLLM_SERVER_DEV_MODE": "1",
        "OMP_NUM_THREADS": "1",
    }


class Job:
    """A process, and all that it starts."""

    def __init__(self, command, settings, log):
        self.log = Path(log)
        with self.log.open("a") as output:
            self.process = subprocess.Popen(command, env=settings, stdout=output, stderr=output)

    def kill(self):
        if self.process.poll() is None:
            own = psutil.Process(self.process.pid)
            for process in (own, *own.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class RefusalError(Exception):
    pass


class Vllm(Job):
    def __init__(
        self, folder, model, *arguments, ranks=1, port=None, settings=None, dtype="float32"
    ):
        port = port or free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [Path(sys.executable).with_name("vllm"), "serve", model, *arguments, *ON_CPU]
        command += ["--host=127.0.0.1", f"--port={port}", f"--dtype={dtype}", f"-tp={ranks}"]
        super().__init__(
            command, environment(folder) | (settings or {}), Path(folder, f"{port}.log")
        )

    def __enter__(self):
        return self.started()

    def started(self):
        end = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < end:
            with contextlib.suppress(OSError, RefusalError):
                self.ask("health")
                return self
            time.sleep(0.05)
        self.kill()
        raise RefusalError(self.log.read_text())

    def ask(self, endpoint, body=None):
        return ask(self.url, endpoint, body)

    @property
    def version(self):
        return self.ask("weight_info")["weight_version"]

    def update(self, **update):
        """As any client of vLLM does it."""
        self.ask("pause?mode=keep", {})
        try:
            self.ask("start_weight_update", {})
            self.ask("update_weights", {"update_info": update})
            self.ask("finish_weight_update", {})
        finally:
            self.ask("resume", {})

    def check(self, version, model):
        answer = answer_of(self.url)
        assert [it["version"] for it in answer["weight_versions"]] == [str(version)]
        judge(answer, lambda _: model)


def ask(url, endpoint, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        f"{url}/{endpoint}", data, {"Content-Type": "application/json"}
    )
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            return json.loads(response.read() or "null")
    except urllib.error.HTTPError as error:
        raise RefusalError(error.read().decode()) from None


def answer_of(url, tokens=8):
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 0, "return_token_ids": True, "return_weight_versions": True}
    return ask(url, "v1/completions", body)["choices"][0]


@torch.no_grad()
def judge(answer, model_of):
    """Each token is the greedy one of the version that it is reported for, with that chance."""
    tokens, spans = torch.tensor(answer["token_ids"]), answer["weight_versions"]
    assert sum(it["end"] - it["start"] for it in spans) == len(tokens) > 0
    for span in spans:
        part = slice(span["start"], span["end"])
        logits = model_of(span["version"])(torch.cat([torch.tensor(PROMPT), tokens])[None]).logits
        best = logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)[part].max(-1)
        assert tokens[part].tolist() == best.indices.tolist(), span
        given = torch.tensor(answer["logprobs"]["token_logprobs"][part])
        torch.testing.assert_close(given, best.values, rtol=0, atol=1e-4)


def new_model(kind="qwen3", **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"max_position_embeddings": 256, "initializer_range": 0.1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    config.architectures = [type(model).__name__]
    return model


def new_tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def published(model, folder):
    model.save_pretrained(folder)
    new_tokenizer().save_pretrained(folder)
    return folder


def side_files(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.json")}


@torch.no_grad()
def nudge(model):
    """Changes a few elements of every tensor, by enough to change the answers."""
    for it in model.parameters():
        it.add_(torch.randn_like(it) * (torch.rand_like(it) < 0.02) * 0.1)


@torch.no_grad()
def as_stored(model):
    rounded = copy.deepcopy(model)
    for it in rounded.parameters():
        it.copy_(it.bfloat16())
    return rounded
