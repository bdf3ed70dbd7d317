"""One worker's side: it reads while the server answers, and copies in the pause."""

import concurrent.futures
from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

import torchcairn as tc
from torchcairn._formats.opening import Step
from torchcairn._native.calls import current_device
from torchcairn._native.errors import to_native
from torchcairn._upstream.vllm_engines import ASK_VERSION, PARTLY_UPDATED, give_workers
from torchcairn._upstream.vllm_models import as_if_reloading, packing_experts
from torchcairn.integrations._vllm.feed import Feed, Weight
from torchcairn.integrations._vllm.placement import (
    Placement,
    can_plan,
    has_tied_head,
    is_head,
    weights_for,
)

_NO_VERSION = "default"  # vLLM's word.


class Receiver:
    def __init__(self, model: Any, config: Any, choice: Mapping[str, Any]) -> None:
        if getattr(model, "secondary_weights", ()):
            raise tc.UnsupportedError(
                f"{type(model).__name__} takes its weights from several checkpoints. Use vLLM's "
                "own load format and backend for it"
            )
        self.version = _NO_VERSION
        self.path: str | None = None
        self._model, self._config = model, config
        self._takes_updates = getattr(config.weight_transfer_config, "backend", "") == "torchcairn"
        group, dtype = get_world_group().cpu_group, config.model_config.dtype
        self._feed = Feed(group, choice, dtype, polls=self._takes_updates)
        self._weights: list[Weight] | None = None  # What every step must have.
        self._placement: Placement | None = None
        self._background = concurrent.futures.ThreadPoolExecutor(
            1, "torchcairn", _use_device, (current_device(),)
        )
        self._preparing: tuple[str, concurrent.futures.Future[None]] | None = None
        model._torchcairn = self

    def start(self, path: str, step: Step) -> None:
        """Fills a model that vLLM has just made."""
        feed = self._feed
        feed.expect([], [])
        with feed.take_any(path, step):
            self._weights = weights_for(self._model, feed.weights())
        with as_if_reloading(self._model):
            placement = self._place(self._weights)
        if self._takes_updates:
            feed.expect(self._weights, placement.boxes())
        else:
            feed.expect(self._weights, placement.direct_boxes, placement.direct_tensors)
        with feed.take_any(path, step) as number:
            if self._takes_updates:
                placement.write_direct(feed)
            placement.write_others(feed)
        self._note_taken(path, number)
        if not self._takes_updates:
            feed.expect([], [])
            feed.close()

    def connect(self) -> None:
        """Once vLLM has finished the model."""
        if self._weights is not None and not can_plan(self._model):
            self._feed.expect(self._weights, None)

    def follow(self, path: str) -> None:
        self.path = path
        self._in_background(lambda: self._feed.follow(path))

    def prepare(self, path: str, step: Step, ticket: str) -> dict[str, Any]:
        """It returns at once, since the server stands still meanwhile. Ask until it is done."""
        if self._preparing is None or self._preparing[0] != ticket:
            self._preparing = ticket, self._in_background(lambda: self._feed.prepare(path, step))
        future = self._preparing[1]
        if not future.done():
            return {"done": False, "error": None}
        error = future.exception()
        return {"done": True, "error": to_native(error) if isinstance(error, Exception) else None}

    def update(self, path: str, step: Step, ticket: str | None, device: torch.device) -> None:
        self._in_background(lambda: None).result()
        is_prepared = self._preparing is not None and self._preparing[0] == ticket
        self._preparing = None
        with self._feed.take(path, step, is_prepared=is_prepared) as number:
            weights = self._weights or weights_for(self._model, self._feed.weights())
            self.version = PARTLY_UPDATED
            start_reload(self._model)
            placement = self._placement
            if placement is None or placement.is_stale():
                placement = self._place(weights)
            placement.write_direct(self._feed)
            placement.write_others(self._feed)
            with packing_experts(self._model):
                finish_reload(self._model, self._config.model_config, device)
        self._note_taken(path, number)
        if self._placement is None:
            self._feed.expect(weights, placement.boxes())
        self._weights, self._placement = weights, placement

    def close(self) -> None:
        self._background.submit(self._feed.close).result()

    def _place(self, weights: list[Weight]) -> Placement:
        is_quantized = self._config.model_config.quantization is not None
        return Placement(self._model, weights, is_quantized=is_quantized)

    def _note_taken(self, path: str, number: int | None) -> None:
        self.path, self.version = path, _NO_VERSION if number is None else str(number)

    def _in_background(self, work: Callable[[], None]) -> "concurrent.futures.Future[None]":
        def with_expectations() -> None:
            if self._weights is None:
                self._weights = _weights_at_start(self._model, self._config)
                self._feed.expect(self._weights, None)
            work()

        return self._background.submit(with_expectations)


def receiver_of(model: Any) -> Receiver | None:
    return getattr(model, "_torchcairn", None)


def _use_device(device: str | None) -> None:
    if device is not None:
        torch.accelerator.set_device_index(device)


def _weights_at_start(model: Any, config: Any) -> list[Weight]:
    """Of a model that another loader has filled. Empty if that loader cannot list its weights."""
    try:
        tensors = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
    except NotImplementedError:
        return []
    is_unused = getattr(model, "is_unused_checkpoint_weight", None) or (lambda _: False)
    weights = [Weight(name, it.dtype, tuple(it.shape)) for name, it in tensors]
    is_tied = has_tied_head(model)
    return [
        it
        for it in weights
        if not (is_unused(it.name) or it.name.endswith("inv_freq") or (is_tied and is_head(it)))
    ]


give_workers(ASK_VERSION, lambda worker: worker.get_model()._torchcairn.version)
