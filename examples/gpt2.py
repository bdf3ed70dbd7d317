"""Saves the pretrained GPT-2 with its AdamW state, and restores both into an empty model.

It needs `pip install transformers`, and downloads openai-community/gpt2 (550 MB).
"""

import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import torchcairn as tc

NAME = "openai-community/gpt2"


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    return loss.item()


def main() -> None:
    text = Path(__file__).with_name("demo.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[:, :64]
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    step(model, optimizer, tokens)

    with tempfile.TemporaryDirectory() as path:
        start = time.perf_counter()
        tc.save(path, {"model": model, "optimizer": optimizer, "rng": tc.RNG()})
        size = tc.inspect(path).tensor_bytes
        print(f"saved {size / 1e9:.2f} GB in {time.perf_counter() - start:.2f} s")
        expected = [step(model, optimizer, tokens) for _ in range(2)]

        # On the meta device the model takes no memory and no time to initialise.
        with torch.device("meta"):
            fresh = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME)).train()
        fresh_optimizer = torch.optim.AdamW(fresh.parameters())
        start = time.perf_counter()
        status = tc.restore(path, {"model": fresh, "optimizer": fresh_optimizer, "rng": tc.RNG()})
        print(f"restored {len(status.restored)} keys in {time.perf_counter() - start:.2f} s")

    losses = [step(fresh, fresh_optimizer, tokens) for _ in range(2)]
    print(f"the original goes on with {expected}\nthe restored one with     {losses}")
    assert losses == expected
    assert all(map(torch.equal, fresh.parameters(), model.parameters()))
    assert fresh.lm_head.weight is fresh.transformer.wte.weight


if __name__ == "__main__":
    main()
