"""Real AdamW steps of a small language model, in float32 on this project's manual."""

from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
Weights = dict[str, torch.Tensor]


def trained(rate: float, steps: int) -> Iterator[Weights]:
    """Yields the weights after each step."""
    guides = sorted(Path(__file__).parents[1].glob("docs/guides/*.md"))
    text = "".join(page.read_text() for page in guides)[: 10 * TOKENS * steps]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for batch in tokens.split(TOKENS)[:steps]:
        model(batch[None], labels=batch[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield {key: it.detach().bfloat16() for key, it in model.named_parameters()}
