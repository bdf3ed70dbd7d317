"""A sampler whose state is the position of all ranks together."""

import threading
from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist

from torchcairn._native.errors import InvalidArgumentError, MismatchError
from torchcairn._upstream.passes import fetching_loaders, without_new_seed

_SAVE_THE_LOADER = "Use torchdata's StatefulDataLoader with workers, and save that instead"


class BatchSampler(torch.utils.data.Sampler[list[int]]):
    """A loader's `batch_sampler` that resumes with any number of ranks and any batch size.

    Each sample of an epoch comes once, and all ranks get equally many batches, of up to
    `batch_size`. Only if a rank would be left with an empty batch does it repeat a sample. Call
    set_epoch() before each epoch. `rank` and `num_replicas` are the default group's, unless given.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        own = (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
        if (rank is None) != (num_replicas is None):
            raise InvalidArgumentError("BatchSampler takes rank and num_replicas together")
        self.rank = own[0] if rank is None else rank
        self.num_replicas = own[1] if num_replicas is None else num_replicas
        if batch_size < 1 or not 0 <= self.rank < self.num_replicas:
            raise InvalidArgumentError(
                f"BatchSampler cannot give batches of {batch_size} to rank {self.rank} of "
                f"{self.num_replicas}"
            )
        self.batch_size = batch_size
        self._order = {"samples": len(dataset), "shuffle": shuffle, "seed": seed}
        self._epoch: int | None = None
        self._position = 0  # How many samples of the epoch all ranks together have had.
        # A restored epoch and position. Each pass over that epoch starts there until one has ended,
        # so that a look at the first batch does not use it up.
        self._resumed: tuple[int, int] | None = None
        self._is_just_restored = False
        self._is_for_workers = False
        self._prepared: tuple[Any, int] | None = None  # Accelerate's loader, and its pass.
        self._thread: int | None = None  # That takes the batches, unless it is the main one.

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._position = epoch, 0

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return len(range(0, self._order["samples"], self.batch_size * self.num_replicas))

    def __iter__(self) -> Iterator[list[int]]:
        return without_new_seed(self._batches()) if self._start() else self._batches()

    def _has_left_restored_epoch(self) -> bool:
        return self._resumed is not None and self._epoch not in (None, self._resumed[0])

    def _start(self) -> int:
        epoch, position = self._resumed or (0, 0)
        return position if self._epoch in (None, epoch) else 0

    def _batches(self) -> Iterator[list[int]]:
        self._is_for_workers, prepared = fetching_loaders()
        self._prepared = None if prepared is None else (prepared, prepared.iteration)
        is_main = threading.current_thread() is threading.main_thread()
        self._thread = None if is_main else threading.get_ident()
        if self._epoch is None:
            self._epoch = self._resumed[0] if self._resumed else 0
        self._position, self._is_just_restored = self._start(), False

        count, replicas = self._order["samples"], self.num_replicas
        with torch.device("cpu"):  # Whatever the program's default is.
            generator = torch.Generator().manual_seed(self._order["seed"] + self._epoch)
            shuffles = self._order["shuffle"]
            order = torch.randperm(count, generator=generator) if shuffles else torch.arange(count)
        while (start := self._position) < count:
            size = min(count - start, self.batch_size * replicas)
            if 0 < count - start - size < replicas:  # Leaves the last batch of each rank a sample.
                size = max(replicas, count - start - replicas)
            self._position += size
            yield order[start + self.rank % size : start + size : replicas].tolist()
        self._position, self._resumed, self._thread = 0, None, None

    def _read_ahead(self) -> str | None:
        """What has taken batches that the training has not had yet, with the way out."""
        if self._is_for_workers:
            return "the loader's workers have read ahead of the training. " + _SAVE_THE_LOADER
        if self._thread not in (None, threading.get_ident()):
            return "another thread reads its batches ahead of the training. " + _SAVE_THE_LOADER
        if self._prepared and self._prepared[0].iteration == self._prepared[1]:
            return (
                "Accelerate's loader has read ahead of the training. Save between epochs, or with "
                "save_state() of torchcairn.integrations.accelerate.Accelerator"
            )
        return None

    def state_dict(self) -> dict[str, Any]:
        restored = self._resumed if self._is_just_restored else None
        epoch, position = restored or (self._epoch or 0, self._position)
        return {"epoch": epoch, "position": position, **self._order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, own in self._order.items():
            if state[name] != own:
                raise MismatchError(
                    f"the sampler was saved with {name}={state[name]}, but has {own}, so its "
                    "position means other samples. Exclude it to start the epoch again"
                )
        self._resumed, self._is_just_restored = (state["epoch"], state["position"]), True
