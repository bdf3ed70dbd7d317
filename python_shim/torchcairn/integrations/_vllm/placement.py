"""Where the weights of a step go in one worker's model."""

import collections
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import check_plannable, plan_loads
from vllm.model_executor.model_loader.reload.direct import mark_loaded

import torchcairn as tc
from torchcairn.integrations._vllm.feed import Box, Feed, Weight

_BATCH_BYTES = 256 << 20
logger = logging.getLogger("torchcairn")


def can_plan(model: torch.nn.Module) -> bool:
    try:
        check_plannable(model)
    except RuntimeError:
        return False
    return not any(it.is_meta for it in model.parameters())


def has_tied_head(model: torch.nn.Module) -> bool:
    tables = [it for it in model.modules() if isinstance(it, VocabParallelEmbedding)]
    heads = {id(getattr(it, "weight", it)) for it in tables if isinstance(it, ParallelLMHead)}
    others = [it for it in tables if not isinstance(it, ParallelLMHead)]
    return any(id(getattr(it, "weight", it)) in heads for it in others)


def is_head(weight: Weight) -> bool:
    return weight.name.endswith("lm_head.weight")


def weights_for(model: torch.nn.Module, weights: Sequence[Weight]) -> list[Weight]:
    """vLLM would drop the head of a tied model without a word, whatever it holds."""
    if not has_tied_head(model):
        return list(weights)
    for head in filter(is_head, weights):
        if not any(it.is_twin and it.shape == head.shape for it in weights):
            raise tc.MismatchError(
                f"the server ties its head to its embeddings, but the step has a {head.name!r} of "
                """its own. Start it with --hf-overrides '{"tie_word_embeddings": false}'"""
            )
    return [it for it in weights if not (is_head(it) and it.is_twin)]


def _addresses_of(model: torch.nn.Module) -> list[int]:
    return [it.data_ptr() for it in model.parameters()]


class Placement:
    """Make and use it while vLLM has the model laid out for loading."""

    def __init__(self, model: Any, weights: Sequence[Weight], *, is_quantized: bool) -> None:
        self.direct_boxes: list[Box] = []
        self.direct_tensors: list[torch.Tensor] = []
        self._model = model
        self._is_checked = is_quantized  # Such a model has parameters that no checkpoint fills.
        self._reshaped: list[tuple[Box, torch.Tensor]] = []
        self._whole = {it.name: it for it in weights}  # These go through the model's own loading.
        self._written = collections.Counter[str]()  # Elements, by the name of the live tensor.
        self._addresses = _addresses_of(model)
        if can_plan(model):
            self._plan()

    def _plan(self) -> None:
        try:
            plan = plan_loads(self._model, [ParamMeta(*it[:3]) for it in self._whole.values()])
        except RuntimeError as error:
            logger.info("each rank reads whole tensors: %s", error)
            return
        for name, entry in plan.entries.items():
            if (places := plan.get_dest(name)) is None:
                continue
            del self._whole[name]
            for (ranges, tensor), write in zip(places, entry.writes, strict=True):
                box = Box(name, [it[0] for it in ranges], [it[1] - it[0] for it in ranges])
                self._written[".".join(filter(None, [write.module, write.tensor]))] += (
                    tensor.numel()
                )
                try:
                    self.direct_tensors.append(tensor.view(box.shape))
                    self.direct_boxes.append(box)
                except RuntimeError:
                    self._reshaped.append((box, tensor))

    def is_stale(self) -> bool:
        """Whether the model's tensors have moved since it was made."""
        return bool(self._written) and self._addresses != _addresses_of(self._model)

    def boxes(self) -> list[Box]:
        placed = self.direct_boxes + [box for box, _ in self._reshaped]
        return placed + [Box.whole(it) for it in self._whole.values()]

    def write_direct(self, feed: Feed) -> None:
        feed.fill(self.direct_boxes, self.direct_tensors)

    def write_others(self, feed: Feed) -> None:
        for box, tensor in self._reshaped:
            staged = torch.empty(box.shape, dtype=tensor.dtype, device="cpu")
            feed.fill([box], [staged])
            tensor.copy_(staged.view(tensor.shape))
        for name in self._written:
            mark_loaded(self._model, name)
        loaded = self._model.load_weights(self._whole_tensors(feed)) if self._whole else set()
        if loaded is not None and not self._is_checked:
            self._check_complete(loaded)
        self._is_checked = True

    def _whole_tensors(self, feed: Feed) -> Iterator[tuple[str, torch.Tensor]]:
        left = collections.deque(it for it in feed.weights() if it.name in self._whole)
        while left:
            batch, size = [], 0
            while left and size < _BATCH_BYTES:
                batch.append(weight := left.popleft())
                size += math.prod(weight.shape) * weight.dtype.itemsize
            tensors = [torch.empty(it.shape, dtype=it.dtype, device="cpu") for it in batch]
            feed.fill([Box.whole(it) for it in batch], tensors)
            yield from zip((it.name for it in batch), tensors, strict=True)

    def _check_complete(self, loaded: set[str]) -> None:
        """vLLM's own check lets a layer go without its weight, or with a part of it."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        unwrapped = {name.replace(".base_layer.", "."): it for name, it in parameters.items()}
        filled = {id(parameters.get(name, unwrapped.get(name))) for name in loaded}  # For LoRA.
        for name, count in self._written.items():
            owner, tensor = self._model.get_submodule(name.rpartition(".")[0]), parameters.get(name)
            is_fused = isinstance(owner, LinearBase) or hasattr(owner, "moe_config")
            may_be_padded = not is_fused or getattr(tensor, "fill_on_reload", False)
            if tensor is not None and (may_be_padded or count >= tensor.numel()):
                filled.add(id(tensor))
        if lacking := [
            name for name, it in parameters.items() if it.numel() and id(it) not in filled
        ]:
            raise tc.MismatchError(
                f"the step does not fill the server's {', '.join(lacking[:5])}. Check that its "
                "configuration is the model's, or name other weights with `select`"
            )
