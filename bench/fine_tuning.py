"""Real AdamW steps of a small language model, in float32 on Python's language reference."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
Weights = dict[str, torch.Tensor]


def trained(rate: float, steps: int) -> Iterator[Weights]:
    """Yields the weights after each step."""
    text = "".join(topics.values())[: 10 * TOKENS * steps]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for batch in tokens.split(TOKENS)[:steps]:
        model(batch[None], labels=batch[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield {key: it.detach().bfloat16() for key, it in model.named_parameters()}
