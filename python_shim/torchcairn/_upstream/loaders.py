"""Lets a pass over a data loader go on where it was, in its order and with its random draws."""

import collections
import copy
import itertools
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from torchcairn._upstream.patching import replaced
from torchcairn._upstream.torch_files import from_tensor, to_tensor

# Where a process stands between two batches: its generators, and the state of its stream.
Mark = dict[str, Any]


def generators() -> Mark:
    """The states of the global ones."""
    mark: Mark = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        mark["numpy"] = numpy.random.get_state(legacy=False)
    return mark


def set_generators(mark: Mark) -> None:
    torch.set_rng_state(mark["torch"].cpu())
    random.setstate(mark["python"])
    if "numpy" in mark:
        sys.modules["numpy"].random.set_state(mark["numpy"])


def _has_shuffle_buffer(examples: Any) -> bool:
    """The state of a Hugging Face data set leaves out the samples in its shuffle buffer."""
    inner = [getattr(examples, "ex_iterable", None), *getattr(examples, "ex_iterables", ())]
    return "BufferShuffled" in type(examples).__name__ or any(
        _has_shuffle_buffer(it) for it in inner if it is not None
    )


def _stream_in(dataset: Any) -> Any:
    """The data set, if it is a stream that can say where it is."""
    if type(dataset).__name__ == "IterableDatasetShard":  # Accelerate's, which has no state.
        dataset = dataset.dataset
    is_stream = isinstance(dataset, IterableDataset) and hasattr(dataset, "load_state_dict")
    is_whole = is_stream and not _has_shuffle_buffer(getattr(dataset, "_ex_iterable", None))
    return dataset if is_whole else None


def _mark_of(stream: Any) -> Mark:
    return generators() | ({} if stream is None else {"stream": copy.deepcopy(stream.state_dict())})


def shufflers_in(thing: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A loader and its samplers, each with the path to it."""
    yield path, thing
    for name in ("sampler", "batch_sampler") if path.count(".") < 4 else ():
        if (inner := getattr(thing, name, None)) is not None:
            yield from shufflers_in(inner, f"{path}.{name}")


def _order_of(loader: Any) -> dict[str, Any]:
    order = {}
    for path, it in shufflers_in(loader):
        if isinstance(getattr(it, "generator", None), torch.Generator):
            order[f"generator{path}"] = it.generator.get_state()
        if isinstance(getattr(it, "initial_seed", None), int):
            order[f"seed{path}"] = it.initial_seed
    return order


def _set_order(loader: Any, order: dict[str, Any]) -> None:
    for path, it in shufflers_in(loader):
        if f"generator{path}" in order and getattr(it, "generator", None) is not None:
            it.generator.set_state(order[f"generator{path}"].cpu())
        if f"seed{path}" in order:
            it.initial_seed = order[f"seed{path}"]


def needs_help(loader: Any) -> bool:
    """The state of torchdata's loader has its place in a pass, but not the pass's order."""
    if not hasattr(loader, "load_state_dict"):
        return True
    return hasattr(loader, "next_iter_state") and not isinstance(loader.dataset, IterableDataset)


@dataclass
class _InWorker:
    """A loader's two functions that run in its workers. Each batch brings a mark along."""

    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    marks: dict[int, Mark]

    def start(self, worker: int) -> None:
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
        if mark := self.marks.get(worker):
            set_generators(mark)
            if "stream" in mark:
                _stream_in(self._worker().dataset).load_state_dict(mark["stream"])

    def collate(self, samples: Any) -> list[Any]:
        batch, worker = self.collate_fn(samples), self._worker()
        mark = _mark_of(_stream_in(worker.dataset))
        # As bytes, since a tensor would travel through shared memory and be pinned.
        return [batch, worker.id, pickle.dumps(mark | {"torch": mark["torch"].tolist()})]

    @staticmethod
    def _worker() -> Any:
        return get_worker_info()


def _unpacked(mark: Mark | bytes) -> Mark:
    if not isinstance(mark, bytes):
        return mark
    sent = pickle.loads(mark)
    return {**sent, "torch": torch.tensor(sent["torch"], dtype=torch.uint8, device="cpu")}


@dataclass
class _SkippingSampler:
    sampler: Iterable[Any]
    skipped: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.skipped, None)


class Resumable:
    """Stands for `loader`, whose user may have fetched up to `lookahead` batches ahead of need.

    A round is one batch of each worker. The marks from before the last few rounds are kept.
    """

    def __init__(self, loader: Any, lookahead: int = 1) -> None:
        self.loader, self._lookahead = loader, lookahead
        self.fetched, self.is_open, self.is_exhausted = 0, False, False
        self.on_pass: Callable[[], object] | None = None
        is_plain = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        self._workers = loader.num_workers if is_plain else 0
        self._is_indexed = is_plain and not isinstance(loader.dataset, IterableDataset)
        self._stream: Any = _stream_in(loader.dataset) if is_plain else None
        self._has_state = hasattr(loader, "load_state_dict")
        self._with_workers: Any = None
        self._start: dict[str, Any] = {}
        self._rounds: collections.deque[Any] = collections.deque(maxlen=lookahead + 2)
        self._latest: dict[int, Any] = {}
        self._saved: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return Resumable, (self.loader, self._lookahead)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return self.__reduce__()

    def __len__(self) -> int:
        return len(self.loader)

    def position(self) -> dict[str, Any]:
        """As plain values and tensors."""
        position = {"order": _order_of(self.loader), "workers": self._lasting_marks()}
        if not self.is_open:
            return position
        rounds = dict(self._rounds)
        if not self._workers:
            rounds[self.fetched] = {0: _mark_of(self._stream)}
        rounds = {0: self._start.get("first", {}), **rounds}
        marks = {
            i: {w: _packed(_unpacked(it)) for w, it in each.items()} for i, each in rounds.items()
        }
        start = {name: it for name, it in self._start.items() if name != "first"}
        return position | {"start": start, "rounds": marks, "fetched": self.fetched}

    def go_to(self, position: dict[str, Any], *, is_inside_pass: bool = True) -> None:
        """The next pass is a new one, unless it is made with rest_after()."""
        self._saved = {
            name: it for name, it in position.items() if is_inside_pass or name != "start"
        }
        _set_order(self.loader, self._saved.get("start", position)["order"])

    @property
    def can_go_on(self) -> bool:
        return self._saved is not None and "start" in self._saved

    def __iter__(self) -> Iterator[Any]:
        saved, self._saved = self._saved, None
        marks = saved["workers"] if saved else {}
        if saved and self._has_state and self.loader.next_iter_state is not None:
            if "start" in saved:
                self._saved = saved
                return self.rest_after(max(saved["fetched"] - self._lookahead, 0))
            self._end_loaded_pass()
            _set_order(self.loader, saved["order"])
        return self._counted(self._open(0, marks, draws_seed=not marks))

    def rest_after(self, consumed: int) -> Iterator[Any]:
        """The pass that go_to() was told of, without its first batches. It starts lazily."""
        saved: Any = self._saved
        self._saved, now = None, generators()
        start, rounds = saved["start"], _with_streams(saved["rounds"])
        is_known = consumed <= saved["fetched"] <= consumed + self._lookahead
        rounds = rounds if start["workers"] == self._workers else {}
        index = max(it for it in rounds if it <= consumed) if is_known and rounds else 0
        if self._has_state and self.loader.next_iter_state is not None:
            index = consumed
        elif self._is_indexed and not (is_known and rounds):
            index = consumed  # Only the order can be what it was.
        elif not self._is_indexed and self._stream is None:
            index = 0

        set_generators(start["generators"])
        _set_order(self.loader, start["order"])
        in_workers = rounds.get(index, {}) if self._workers else {}
        opened = self._open(index, in_workers, draws_seed=start["draws_seed"])
        if not self._workers:
            self._jump(opened, index, rounds)
        self._start["first"] = rounds.get(0, {})
        batches, ahead = self._counted(opened), []
        for number in range(index, max(consumed, saved["fetched"] if is_known else 0)):
            if not self._workers and rounds.get(number):
                set_generators(rounds[number][0])
            taken = list(itertools.islice(batches, 1))
            ahead += taken if number >= consumed else []
        set_generators(now)
        yield from ahead
        yield from batches

    def _end_loaded_pass(self) -> None:
        """Otherwise the next pass would be the empty rest of the loaded one."""
        now, iterator = generators(), self.loader._get_iterator()
        next(iterator, None)
        set_generators(now)

    def _lasting_marks(self) -> dict[int, Mark]:
        """Workers that outlast a pass carry their generators into the next."""
        latest = self._latest if self._workers and self.loader.persistent_workers else {}
        return {w: _without_stream(_unpacked(it)) for w, it in latest.items()}

    def _open(self, index: int, marks: dict[int, Mark], *, draws_seed: bool) -> Any:
        if self.on_pass is not None:
            self.on_pass()
        has_workers_already = self._with_workers is not None
        # torchdata's loader makes its first iterator when it is first asked for its state.
        draws_seed &= not getattr(self.loader, "_initial_iter_for_state_dict", False)
        self._start = {"generators": generators(), "order": _order_of(self.loader)}
        self._start |= {"workers": self._workers}
        self._start |= {"draws_seed": draws_seed and not has_workers_already}
        self.fetched, self.is_open, self.is_exhausted = index, True, False
        self._rounds.clear()
        if not self._workers and draws_seed:
            return iter(self.loader)
        if not self._workers:
            with replaced(self.loader, "generator", torch.Generator()):
                return iter(self.loader)
        self._latest = self._lasting_marks() if has_workers_already and not marks else dict(marks)
        self._start["first"] = dict(self._latest)
        if has_workers_already and not (index or marks):
            return iter(self._with_workers)
        return self._start_workers(index, marks, draws_seed)

    def _start_workers(self, index: int, marks: dict[int, Mark], draws_seed: bool) -> Any:
        twin = copy.copy(self.loader)
        functions = _InWorker(twin.collate_fn, twin.worker_init_fn, marks)
        vars(twin).update(
            collate_fn=functions.collate, worker_init_fn=functions.start, _iterator=None
        )
        skipping = _SkippingSampler(twin._index_sampler, index)
        if index and self._is_indexed:
            vars(twin)["sampler" if twin.batch_sampler is None else "batch_sampler"] = skipping
        if not draws_seed:
            twin.generator = torch.Generator()
        self._with_workers = twin if twin.persistent_workers else None
        iterator = iter(twin)
        skipping.skipped = 0
        return iterator

    def _jump(self, iterator: Any, index: int, rounds: dict[int, dict[int, Mark]]) -> None:
        """In this process, and without loading what comes before."""
        if rounds.get(0):
            set_generators(rounds[0][0])  # The sampler draws its seed when it is first asked.
        if self._is_indexed:
            collections.deque(itertools.islice(iterator._sampler_iter, index), maxlen=0)
        elif isinstance(rest := getattr(iterator, "_sampler_iter", None), itertools.islice):
            # torchdata skips only when it is asked for more.
            iterator._sampler_iter = itertools.chain([*itertools.islice(rest, 1)], rest)
        elif index and self._stream is not None:
            self._stream.load_state_dict(rounds[index][0]["stream"])
            iterator._dataset_fetcher.dataset_iter = iter(self.loader.dataset)

    def _counted(self, iterator: Iterator[Any]) -> Iterator[Any]:
        last_worker, own_pass = sys.maxsize, self._start
        try:
            while True:
                if not self._workers:
                    self._rounds.append((self.fetched, {0: _mark_of(self._stream)}))
                    self._start.setdefault("first", self._rounds[-1][1])
                batch = next(iterator)
                if self._workers:
                    batch, worker, mark = batch
                    if worker <= last_worker:
                        self._rounds.append((self.fetched, dict(self._latest)))
                    self._latest[worker], last_worker = mark, worker
                self.fetched += 1
                yield batch
        except StopIteration:
            self.is_exhausted = True
        finally:
            self.is_open &= self._start is not own_pass


def _packed(mark: Mark) -> Mark:
    """A stream's state may hold anything."""
    return {**mark, "stream": to_tensor(mark["stream"])} if "stream" in mark else mark


def _with_streams(rounds: dict[int, dict[int, Mark]]) -> dict[int, dict[int, Mark]]:
    """If their states are more than plain data, the pass is replayed from its start."""
    try:
        for mark in (it for marks in rounds.values() for it in marks.values() if "stream" in it):
            mark["stream"] = from_tensor(mark["stream"])
    except pickle.UnpicklingError:
        return {0: {worker: _without_stream(it) for worker, it in rounds[0].items()}}
    return rounds


def _without_stream(mark: Mark) -> Mark:
    return {name: it for name, it in mark.items() if name != "stream"}
