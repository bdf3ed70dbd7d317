"""A save sees all that was queued before it, and a restore is whole before anything after it."""

import pytest
import torch
from torch import nn

import torchcairn as tc
from accelerator import DEVICES, FIRST, LAST, draw, on_new_stream, set_number, stall
from helpers import DTYPES, assert_same, data_files, small_model

SAVES = {
    "blocking": tc.save,
    "background": lambda *it, **options: tc.save_async(*it, **options).wait(),
    "overlapped": lambda *it, **options: tc.save_async(*it, overlap=True, **options).wait(),
}
any_save = pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
SMALL_BUDGET = 2**20


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)


def layouts(device, fill):
    return {
        "plain": fill(600, 700).to(device),
        "transposed": fill(600, 700).T.contiguous().to(device).T,
        "channels_last": fill(4, 50, 30, 30).to(memory_format=torch.channels_last).to(device),
        "every_other": fill(300, 700).repeat_interleave(2, 1).to(device)[:, ::2],
        "scalar": fill().to(device),
        "empty": fill(0, 3).to(device),
        "on_host": fill(70, 9),
    }


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@any_save
def test_a_save_waits_for_the_callers_stream_on_every_device(path, save):
    state = {str(it): nn.Linear(4, 4).to(it) for it in DEVICES}
    streams = [torch.Stream(it) for it in DEVICES]
    before = [torch.accelerator.current_stream(it) for it in DEVICES]
    try:
        for stream, layer in zip(streams, state.values(), strict=True):
            torch.accelerator.set_stream(stream)
            stall()
            nn.init.constant_(layer.weight, 7)
        torch.accelerator.set_device_index(0)
        save(path, state)
    finally:
        for stream in reversed(before):
            torch.accelerator.set_stream(stream)
    assert all(it["weight"].eq(7).all() for it in tc.load(path).values())


@any_save
@pytest.mark.parametrize("budget", [SMALL_BUDGET, 2**26])
def test_every_layout_is_saved(path, save, budget):
    save(path, layouts(LAST, numbered), memory_budget=budget)
    assert_same(tc.load(path), layouts("cpu", numbered))


@pytest.mark.parametrize("budget", [SMALL_BUDGET, 2**26])
@pytest.mark.parametrize("saver", [tc.save, lambda path, state: torch.save(state, path)])
def test_every_layout_is_restored_when_restore_returns(path, saver, budget):
    saver(path, expected := layouts("cpu", numbered))
    live = layouts(LAST, zeros)
    set_number("delay", 20_000)
    tc.restore(path, live, memory_budget=budget)
    assert_same(dict(reversed(live.items())), expected)


@any_save
def test_a_tensor_in_column_tiles(path, save):
    set_number("delay", 500)
    expected = numbered(4100, 4100)
    save(path, {"x": expected.to(FIRST)})
    tc.restore(path, live := {"x": torch.zeros_like(expected, device=FIRST)})
    assert live["x"].cpu().equal(expected)


def test_every_dtype_and_lazy_view(path):
    bits = numbered(8, 32).view(torch.uint8) % 2
    state = {str(it): bits.view(it) for it in DTYPES}
    live = {key: bits.to(FIRST).view(it.dtype)[:, ::2] for key, it in state.items()}
    state = {key: it[:, ::2] for key, it in state.items()}
    state["conjugate"] = torch.tensor([1j, 2]).conj()
    live["conjugate"] = torch.tensor([1j, 2]).to(FIRST).conj()
    tc.save(path, live)
    assert_same(tc.load(path), state)
    assert_same(tc.load(path, device=FIRST), state)


def test_a_restore_comes_after_what_was_queued_on_its_target(path):
    tc.save(path, {"x": torch.ones(4)})
    live = torch.zeros(4, device=FIRST)
    with on_new_stream():
        stall()
        live.fill_(5)
        tc.restore(path, {"x": live})
        assert live.tolist() == [1] * 4


@any_save
def test_a_pinned_host_tensor_is_ordered_after_the_copies_queued_for_it(path, save):
    host, source = torch.empty(1000, pin_memory=True).zero_(), torch.ones(1000, device=LAST)
    with on_new_stream(LAST):
        stall()
        host.copy_(source, non_blocking=True)
        save(path, {"x": host})
        source.fill_(2)
        stall()
        host.copy_(source, non_blocking=True)
        tc.restore(path, {"x": host})
    torch.accelerator.synchronize(LAST)
    assert host.eq(1).all()


def test_new_tensors_belong_to_the_callers_stream_and_wait_for_their_memory(path):
    tc.save(path, {"x": torch.ones(12345)})
    with on_new_stream():
        earlier = torch.empty(12345, device=FIRST)
        address = earlier.data_ptr()
        stall()
        earlier.fill_(5)
        del earlier
        loaded = tc.load(path, device=FIRST)["x"]
        assert loaded.data_ptr() == address
        assert loaded.cpu().eq(1).all()


def test_nothing_is_still_being_written_after_a_failure(path):
    tc.save(path, {"x": numbered(2**20)}, threads=1)
    (file,) = data_files(path)
    data = bytearray(file.read_bytes())
    data[2**21 + 2**19] ^= 1
    file.write_bytes(data)
    live = torch.full([2**20], -1, dtype=torch.int32).to(FIRST)
    set_number("delay", 50_000)
    with pytest.raises(tc.CorruptionError):
        tc.restore(path, {"x": live}, threads=1)
    set_number("delay", 0)
    at_once = live.cpu()
    torch.accelerator.synchronize()
    assert live.cpu().equal(at_once)
    assert ((at_once == -1) | (at_once == numbered(2**20))).all()


@any_save
def test_casts_agree_with_those_of_the_host(path, save):
    expected = torch.randn(300, 500)
    save(path, {"x": expected.to(FIRST)}, store_as={"x": torch.bfloat16})
    tc.restore(
        path, live := {"x": torch.zeros(300, 500, dtype=torch.float64, device=FIRST)}, cast=True
    )
    assert live["x"].cpu().equal(expected.bfloat16().double())


def test_a_manager_resumes_an_optimizer_on_the_device(tmp_path):
    set_number("delay", 0)

    def run(steps, directory):
        model = small_model()[0].to(FIRST)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        with tc.Manager(
            directory, {"m": model, "opt": optimizer}, overlap=True, reuse=True
        ) as manager:
            for step in range((manager.restore() or 0) + 1, steps + 1):
                for parameter in model.parameters():
                    parameter.grad = torch.full_like(parameter, step)
                optimizer.step()
                manager.save(step)
        assert optimizer.state[model.weight]["exp_avg"].device == FIRST
        return model.state_dict()

    run(2, tmp_path / "resumed")
    assert_same(run(4, tmp_path / "resumed"), run(4, tmp_path / "straight"))


def test_the_generators_of_all_devices_come_back(path):
    for device in DEVICES:
        torch.empty(1, device=device)
    tc.save(path, {"rng": tc.RNG()})
    expected = [draw(it) for it in DEVICES]
    tc.restore(path, {"rng": tc.RNG()})
    assert_same([draw(it) for it in DEVICES], expected)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("default", [FIRST, "meta"], ids=str)
def test_the_default_device_changes_no_order_of_data(path, shuffle, default):
    def state():
        return {"data": tc.BatchSampler(range(8), 2, shuffle=shuffle), "rng": tc.RNG()}

    expected = list(state()["data"])
    with torch.device(default):
        batches = iter((saved := state())["data"])
        first = next(batches)
        tc.save(path, saved)
        tc.restore(path, live := state())
        assert [first, *live["data"]] == expected


def test_the_ops_stay_out_of_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in torch.ops.torchcairn.save_tensors.default.tags
