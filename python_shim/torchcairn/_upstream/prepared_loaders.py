"""Resumes the data loaders that Accelerate has prepared, which include the Trainer's."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher

from torchcairn._upstream.loaders import Resumable, needs_help


class PreparedLoader:
    """Watches `loader`, which fetches one batch ahead."""

    def __init__(self, loader: Any) -> None:
        self.loader, self._epoch = loader, None
        is_fetched_for_all = isinstance(loader, DataLoaderDispatcher) and not (
            loader.split_batches or getattr(loader, "submesh_tp", None)
        )
        self._fetches = loader.state.num_processes if is_fetched_for_all else 1
        inner = loader.base_dataloader
        self._inner = Resumable(inner.loader if type(inner) is Resumable else inner, self._fetches)
        self._inner.on_pass = self._note_epoch
        loader.base_dataloader = self._inner

    @staticmethod
    def suits(loader: Any) -> bool:
        return "base_dataloader" in getattr(loader, "__dict__", ()) and needs_help(
            loader.base_dataloader
        )

    def _note_epoch(self) -> None:
        self._epoch = self.loader.iteration

    def epoch(self) -> int:
        """Accelerate counts a pass only after the loop, so not yet during its last batch."""
        is_uncounted = self._inner.is_exhausted and self.loader.iteration == self._epoch
        return int(self.loader.iteration + is_uncounted)

    def consumed(self) -> int:
        """The batches of the pass under way that its user has had."""
        return max(self._inner.fetched // self._fetches - 1, 0) if self._inner.is_open else 0

    def position(self) -> dict[str, Any]:
        return self._inner.position()

    def go_to(self, position: dict[str, Any]) -> None:
        self._inner.go_to(position)

    def rest_after(self, batches: int) -> Any:
        """As skip_first_batches(). None unless a pass was under way at the restored step."""
        if not self._inner.can_go_on:
            return None
        rest = copy.copy(self.loader)
        rest.base_dataloader = _Rest(self._inner, batches * self._fetches, self.loader)
        return rest


@dataclass
class _Rest:
    inner: Resumable
    consumed: int
    original: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.inner.__class__

    def __len__(self) -> int:
        return max(len(self.inner) - self.consumed, 0)

    def __iter__(self) -> Iterator[Any]:
        yield from self.inner.rest_after(self.consumed)
        self.original.iteration += 1
