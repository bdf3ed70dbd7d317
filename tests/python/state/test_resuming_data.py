"""A run that is resumed sees the batches and the random numbers of one that was never stopped."""

import concurrent.futures

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import torchcairn as tc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Stream(IterableDataset):
    def __iter__(self):
        return (it + torch.rand(()) for it in range(6))


def with_sampler(cls=DataLoader):
    sampler = tc.BatchSampler(range(6), 2)
    loader = cls(range(6), batch_sampler=sampler)
    return loader, sampler if cls is DataLoader else loader, sampler


def stateful(dataset=range(6), **options):
    loader = StatefulDataLoader(dataset, 2, **options)
    return loader, loader, loader.sampler


LOADERS = {
    "sampler": with_sampler,
    "sampler in torchdata": lambda: with_sampler(StatefulDataLoader),
    "in order": stateful,
    "shuffled": lambda: stateful(shuffle=True),
    "generator": lambda: stateful(shuffle=True, generator=torch.Generator()),
    "workers": lambda: stateful(shuffle=True, generator=torch.Generator(), num_workers=1),
    "by epoch": lambda: stateful(sampler=DistributedSampler(range(6), 1, 0)),
    "stream": lambda: stateful(Stream()),
}


def run(make, path, *, save_at=None, resume_at=None):
    """A place is an epoch and how many of its batches are done, or None before its pass opens."""
    torch.manual_seed(0 if resume_at is None else 1)
    loader, position, sampler = make()
    state, seen = {"data": position, "rng": tc.RNG()}, []

    def reach(place):
        if place == save_at:
            tc.save(path, state)
            seen.append("saved")

    first, done = resume_at or (1, None)
    if resume_at:
        tc.restore(path, state)
        tc.save(path, state)
        tc.restore(path, state)
    for epoch in range(first, 4):
        reach((epoch, None))
        getattr(sampler, "set_epoch", id)(epoch)
        for count, batch in enumerate(loader, 1 + (done or 0) * (epoch == first)):
            seen.append((batch.tolist(), torch.rand(()).item()))
            reach((epoch, count))
    return seen


@pytest.mark.parametrize("place", [(1, None), (1, 1), (1, 3), (2, None)])
@pytest.mark.parametrize("name", LOADERS)
def test_neither_a_save_nor_a_resume_changes_a_draw(path, name, place):
    make = LOADERS[name]
    saving = run(make, path, save_at=place)
    rest = saving[saving.index("saved") + 1 :]
    saving.remove("saved")
    assert saving == run(make, path)
    assert run(make, path, resume_at=place) == rest


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
def test_an_epoch_may_end_before_its_loader_does(path, cls):
    def epochs(numbers):
        torch.manual_seed(numbers[0])
        loader, position, sampler = with_sampler(cls)
        state, seen = {"data": position, "rng": tc.RNG()}, []
        if numbers[0] > 0:
            tc.restore(path, state)
        for epoch in numbers:
            sampler.set_epoch(epoch)
            seen.append((next(iter(loader)).tolist(), torch.rand(()).item()))
            if epoch == 0:
                tc.save(path, state)
        return seen

    assert epochs([0, 1, 2])[1:] == epochs([1, 2])


class Noisy(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, _):
        return torch.rand(())

    def state_dict(self):
        return {"rng": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["rng"])


def test_a_data_set_may_restore_the_global_generator_itself(path):
    next(batches := iter(loader := StatefulDataLoader(Noisy(), 2)))
    tc.save(path, loader)
    rest = torch.cat(list(batches))
    tc.restore(path, loader := StatefulDataLoader(Noisy(), 2))
    assert torch.cat(list(loader)).equal(rest)


def test_a_look_at_the_first_batch_leaves_the_restored_position(path):
    loader, sampler, _ = with_sampler()
    sampler.set_epoch(2)
    whole = [it.tolist() for it in loader]
    next(iter(loader))
    tc.save(path, sampler)
    loader, sampler, _ = with_sampler()
    tc.restore(path, sampler)
    unused = iter(loader), iter(loader)
    del unused
    assert next(iter(loader)).tolist() == whole[1]
    sampler.set_epoch(2)
    assert [it.tolist() for it in loader] == whole[1:]
    assert [it.tolist() for it in loader] == whole
    assert loader.generator is None


def test_a_sampler_that_a_thread_reads_ahead_is_refused(path):
    loader, sampler, _ = with_sampler()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(next, iter(loader)).result()
        with pytest.raises(tc.UnsupportedError, match="'data': another thread"):
            tc.save(path, {"data": sampler})
        thread.submit(tc.save, path, {"data": sampler}).result()
        thread.submit(list, loader).result()
    tc.save(path, {"data": sampler})
