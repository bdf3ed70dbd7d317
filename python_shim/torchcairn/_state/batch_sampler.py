"""A sampler whose state is the position of all ranks together."""

import traceback
from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist

from torchcairn._native.errors import InvalidArgumentError, MismatchError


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
        self._resumed: tuple[int, int] | None = None  # An epoch and a position to start from.
        self._is_read_ahead = False

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._position = epoch, 0

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return len(range(0, self._order["samples"], self.batch_size * self.num_replicas))

    def __iter__(self) -> Iterator[list[int]]:
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        self._is_read_ahead = any(
            "MultiProcessingDataLoader" in type(it).__name__ for it in callers
        )
        epoch, position = self._resumed or (0, 0)
        self._epoch = epoch if self._epoch is None else self._epoch
        self._position, self._resumed = position if epoch == self._epoch else 0, None

        count, replicas = self._order["samples"], self.num_replicas
        generator = torch.Generator().manual_seed(self._order["seed"] + self._epoch)
        is_shuffled = self._order["shuffle"]
        order = torch.randperm(count, generator=generator) if is_shuffled else torch.arange(count)
        while (start := self._position) < count:
            size = min(count - start, self.batch_size * replicas)
            if 0 < count - start - size < replicas:  # Leaves the last batch of each rank a sample.
                size = max(replicas, count - start - replicas)
            self._position += size
            yield order[start + self.rank % size : start + size : replicas].tolist()
        self._position = 0

    def state_dict(self) -> dict[str, Any]:
        epoch, position = self._resumed or (self._epoch or 0, self._position)
        return {"epoch": epoch, "position": position, **self._order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, own in self._order.items():
            if state[name] != own:
                raise MismatchError(
                    f"the sampler was saved with {name}={state[name]}, but has {own}, so its "
                    "position means other samples. Exclude it to start the epoch again"
                )
        self._resumed = state["epoch"], state["position"]
