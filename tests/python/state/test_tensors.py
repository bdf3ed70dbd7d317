"""Every kind of tensor goes to disk and back exactly."""

import os

import pytest
import safetensors
import safetensors.torch
import torch

import torchcairn as tc
from helpers import DTYPES, assert_same, data_files, run_python, tensor_bytes


def random_bits(dtype, rows=5, columns=6):
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (rows, columns * dtype.itemsize), dtype=torch.uint8).view(dtype)


def bits_of(tensor):
    return tensor.view(torch.uint8).tolist()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(path, dtype):
    saved, staged = random_bits(dtype), random_bits(dtype)
    tc.save(path, {"direct": saved, "staged": staged.T})
    loaded = tc.load(path)["direct"]
    assert (loaded.dtype, bits_of(loaded)) == (dtype, bits_of(saved))

    direct, strided = random_bits(dtype), random_bits(dtype)
    tc.restore(path, {"direct": direct, "staged": strided.T})
    assert (bits_of(direct), bits_of(strided)) == (bits_of(saved), bits_of(staged))


VIEWS = {
    "scalar": lambda base: base[1, 2, 3],
    "empty": lambda base: base[:, :0],
    "transposed": lambda base: base.transpose(0, 2),
    "stepped": lambda base: base[::2, 1::3],
    "short runs": lambda base: base[1:, 2:, :150],
    "long runs": lambda base: base[1:, 2:],
    "conjugate": lambda base: base.conj(),
    "negative": lambda base: base.conj().imag,
    "channels last": lambda base: base[None].permute(0, 3, 1, 2),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_save_their_values_and_restore_in_place(path, view, inference):
    with torch.inference_mode(inference):
        source = torch.randn(9, 130, 170, dtype=torch.complex64)
        tc.save(path, {"x": view(source)}, memory_budget=2**20)
        assert_same(tc.load(path)["x"], view(source))

        target, expected = torch.zeros_like(source), torch.zeros_like(source)
        view(expected).copy_(view(source))
        tc.restore(path, {"x": view(target)}, memory_budget=2**20)
        assert_same(target, expected)


def test_an_expanded_tensor_saves_but_is_no_target(path):
    tc.save(path, {"x": torch.arange(3).expand(4, 3)})
    assert tc.load(path)["x"].tolist() == [[0, 1, 2]] * 4
    with pytest.raises(tc.MismatchError, match=r"x: .*share memory"):
        tc.restore(path, {"x": torch.zeros(3, dtype=torch.int64).expand(4, 3)})


def test_a_slice_stores_only_its_own_elements(path):
    tc.save(path, {"x": torch.randn(1_000_000)[5000:6000]})
    assert sum(file.stat().st_size for file in data_files(path)) < 4400


def test_a_lazy_clone_is_unshared_before_it_is_restored(path):
    tc.save(path, torch.ones(4))
    original = torch.zeros(4)
    clone = torch._lazy_clone(original)
    tc.restore(path, clone)
    assert (clone.tolist(), original.tolist()) == ([1] * 4, [0] * 4)


def test_lazy_clones_are_not_tied(path):
    tc.save(path, [torch.ones(4), torch.full((4,), 2.0)])
    original = torch.zeros(4)
    live = [original, torch._lazy_clone(original)]
    tc.restore(path, live)
    assert [tensor[0] for tensor in live] == [1, 2]

    tc.save(path, [original, torch._lazy_clone(original), original[:]])
    assert [info.tied_to for info in tc.inspect(path).tensors.values()] == [None, None, "0"]


def test_autograd_notices_a_restore(path):
    weight = torch.nn.Parameter(torch.ones(3))
    tc.save(path, weight)
    loss = (weight * weight).sum()
    tc.restore(path, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_matrix_is_tiled_and_comes_back_whole(path, threads):
    saved = torch.arange(4099 * 4101, dtype=torch.int32).view(4099, 4101)
    tc.save(path, {"x": saved}, threads=threads)
    assert torch.equal(tc.load(path, threads=4 - threads)["x"], saved)
    transposed = torch.zeros(4101, 4099, dtype=torch.int32).T
    tc.restore(path, {"x": transposed})
    assert torch.equal(transposed, saved)


def test_a_tensor_over_4_gib_stays_within_the_memory_budget(path):
    run_python(
        """
        import torch, torchcairn as tc
        from helpers import peak_memory as peak
        x = torch.full((2**32 + 4096,), 7, dtype=torch.uint8)
        marks = [0, 2**31, 2**32 - 1, 2**32, 2**32 + 4095]
        x[marks] = torch.arange(5, dtype=torch.uint8)
        before = peak()
        tc.save(sys.argv[1], {"x": x})
        x.zero_()
        tc.restore(sys.argv[1], {"x": x})
        assert peak() - before < 64 * 2**20, peak() - before
        assert x[marks].tolist() == [0, 1, 2, 3, 4]
        x[marks] = 7
        assert x.min() == 7 == x.max()
        tc.save(sys.argv[1], {})
        """,
        path,
    )


def test_staging_stays_within_the_memory_budget(path):
    run_python(
        """
        import torch, torchcairn as tc
        from helpers import peak_memory as peak
        x = torch.ones(8192, 8192).T
        before = peak()
        tc.save(sys.argv[1], {"x": x}, memory_budget=2**24, store_as={"x": torch.bfloat16})
        tc.restore(sys.argv[1], {"x": x}, memory_budget=2**24)
        assert peak() - before < 2**24, peak() - before
        """,
        path,
    )


def test_data_files_are_safetensors_files(path):
    state = {
        "bytes": torch.arange(3, dtype=torch.uint8),
        'quoted "\\ é': torch.randn(2, 3, dtype=torch.float64),
        "__metadata__": torch.randn(5).bfloat16(),
        "complex": torch.randn(2, dtype=torch.complex128),
    }
    tc.save(path, state)
    (file,) = data_files(path)
    stored = safetensors.torch.load_file(file)
    assert_same(stored['quoted "\\ é'], state['quoted "\\ é'])
    assert {tensor_bytes(x) for x in state.values()} < {tensor_bytes(x) for x in stored.values()}


def test_any_unicode_in_keys_and_paths(tmp_path):
    names = ["", "日本語", "🙂", "a\0b", "a/b", "\n", "\ud800", "\xe9", "e\u0301", "..", "x" * 5000]
    state = {name: {name: torch.tensor(i), "text": name} for i, name in enumerate(names)}
    for folder in ("模型 🙂", os.fsdecode(b"\xff\xfe")):
        tc.save(tmp_path / folder, state)
        assert_same(tc.load(tmp_path / folder), state)
        assert len(tc.restore(tmp_path / folder, state).restored) == 2 * len(names)
        safetensors.torch.load_file(next(tmp_path.glob("模型*/*.safetensors")))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: torch.empty(3, device="meta"), "meta device"),
        (torch.nn.UninitializedParameter, "lazy"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_key(path, make, advice):
    with pytest.raises(tc.UnsupportedError, match=rf"'outer\.odd'.*{advice}"):
        tc.save(path, {"outer": {"fine": torch.ones(1), "odd": make()}})
    assert not path.exists()


def test_a_tensor_whose_storage_was_freed_is_refused(path):
    freed = torch.ones(1000)
    freed.untyped_storage().resize_(0)
    with pytest.raises(tc.UnsupportedError, match=r"'x'.*freed"):
        tc.save(path, {"x": freed})


@pytest.mark.parametrize("width", [256, 257])
@pytest.mark.parametrize(("start", "columns"), [(0, 64), (16, 64), (1, 64), (16, 65)])
def test_short_rows_land_in_their_columns_whatever_their_alignment(path, width, start, columns):
    saved, live = torch.rand(3000, columns), torch.zeros(3000, width)
    expected = live.clone()
    expected[:, start : start + columns] = saved
    tc.save(path, saved)
    tc.restore(path, live[:, start : start + columns])
    assert torch.equal(live, expected)
