"""Reinforcement learning under FSDP2, with vLLM's servers answering from each new policy.

policy_loop.sh starts it with all that it needs. It may be killed and started again at any time.
The reward is a toy: the share of even token ids.
"""

import argparse
import json
import logging
import tempfile
import time
import urllib.request
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchcairn as tc
from torchcairn.integrations.vllm import publish

PROMPT = [1, 2, 3]


def rollouts(server: str) -> torch.Tensor:
    """Waits for a server that is starting."""
    body = {"prompt": PROMPT, "n": 4, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    request = urllib.request.Request(
        f"{server}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    while True:
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                answers = json.load(response)["choices"]
            return torch.tensor([PROMPT + it["token_ids"] for it in answers])
        except OSError:
            time.sleep(1)


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    answers = tokens[:, len(PROMPT) :]
    rewards = (answers % 2 == 0).float().mean(1)
    logits = model(tokens).logits[:, len(PROMPT) - 1 : -1]
    chances = logits.log_softmax(-1).gather(-1, answers[..., None]).sum((1, 2))
    (-(rewards - 0.5) * chances).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return rewards.mean().item()


def side_files(name: str, model: torch.nn.Module) -> dict[str, bytes]:
    """With these among its assets, a run is all that a server needs."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a language model of transformers")
    parser.add_argument("place", help="a directory or bucket for the two runs")
    parser.add_argument("servers", nargs="+")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rate", type=float, default=1e-5)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    assets = side_files(arguments.model, model)
    for part in (*model.model.layers, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.rate)
    state = {"model": model, "optimizer": optimizer}
    served = {"store_as": {"model": torch.bfloat16}, "deltas": True, "assets": assets}

    with (
        tc.Manager(f"{arguments.place}/state", state, every_steps=5, keep_last=2) as training,
        tc.Manager(f"{arguments.place}/policy", {"model": model}, keep_last=8, **served) as policy,
    ):
        # Versions go on counting after a restart, so that no number stands for two policies.
        version = policy.latest_step() or 0
        for step in range((training.restore() or 0) + 1, arguments.steps + 1):
            version += 1
            try:
                publish(policy, version, arguments.servers)
            except tc.CorruptionError as error:
                logging.warning("the old policy answers once more: %s", error)
            server = arguments.servers[dist.get_rank() % len(arguments.servers)]
            reward = learn(model, optimizer, rollouts(server))
            training.save(step)
            if dist.get_rank() == 0:
                print(f"step {step}: policy {version} has earned {reward:.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
