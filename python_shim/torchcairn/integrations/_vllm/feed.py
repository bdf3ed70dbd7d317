"""A run's weights for one worker. Its decisions are all made in plugin/serving/."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchcairn._api import exiting
from torchcairn._api.arguments import restore_arguments
from torchcairn._api.groups import ProcessGroup, members_of
from torchcairn._formats.opening import Step, step_texts
from torchcairn._native import classes, values, wire
from torchcairn._native.calls import path_argument, run

_POLL_SECONDS = 1.0


class Weight(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_twin: bool = False


class Box(NamedTuple):
    name: str
    origin: list[int]
    shape: list[int]

    @classmethod
    def whole(cls, weight: Weight) -> "Box":
        return cls(weight.name, [0] * len(weight.shape), list(weight.shape))


class Feed:
    """plugin/serving/weight_feed.h explains each method."""

    def __init__(
        self, group: ProcessGroup, choice: Mapping[str, Any], dtype: torch.dtype, *, polls: bool
    ) -> None:
        self._dtype = values.dtype_name(dtype)
        members = members_of({"group": group}, collective=True)
        with restore_arguments(members, choice) as arguments:
            seconds = _POLL_SECONDS if polls else None
            self._core = run(classes.WeightFeed.open_feed, arguments, seconds)
        exiting.close_at_exit(self)

    def expect(
        self,
        weights: Sequence[Weight],
        boxes: Sequence[Box] | None,
        tensors: Sequence[torch.Tensor] = (),
    ) -> None:
        rows = [[it.name, values.dtype_name(it.dtype), list(it.shape)] for it in weights]
        wish = [rows, None if boxes is None else [list(it) for it in boxes], self._dtype]
        run(self._core.expect, wire.encode(wish), list(tensors))

    def follow(self, path: str) -> None:
        run(self._core.follow, path_argument(path))

    def prepare(self, path: str, step: Step) -> None:
        run(self._core.prepare, *_address(path, step))

    def take_any(self, path: str, step: Step) -> contextlib.AbstractContextManager[int | None]:
        return self._while_taken(run(self._core.take_any, *_address(path, step)))

    def take(
        self, path: str, step: Step, *, is_prepared: bool
    ) -> contextlib.AbstractContextManager[int | None]:
        return self._while_taken(run(self._core.take, *_address(path, step), is_prepared))

    @contextlib.contextmanager
    def _while_taken(self, number: int | None) -> Iterator[int | None]:
        try:
            yield number
        finally:
            run(self._core.release)

    def weights(self) -> list[Weight]:
        return [Weight(*row) for row in wire.decode(run(self._core.weights))]

    def fill(self, boxes: Sequence[Box], tensors: Sequence[torch.Tensor]) -> None:
        run(self._core.fill, wire.encode([list(it) for it in boxes]), list(tensors))

    def close(self) -> None:
        run(self._core.close)


def _address(path: str, step: Step) -> tuple[bytes, str]:
    return path_argument(path), step_texts([step])[0]
