"""The stored run with deltas, for torchcairn and for a reader that knows only the format's page."""

import ctypes
from pathlib import Path

import pytest
import safetensors.torch
import torch

import torchcairn as tc
from delta_samples import state_at
from helpers import assert_same, tensor_bytes

RUN = Path(__file__).parents[1] / "data/deltas/run"
EXPONENTS = {torch.float64: (52, 0x7FF), torch.float32: (23, 0xFF), torch.bfloat16: (7, 0xFF)}
STEP_CODES = [(0, 0), (1, 0), (2, 0), (3, 0), (4, 2), (8, 3), (16, 5)]


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_each_step_is_read(step):
    assert_same(tc.load(RUN, step=step), state_at(step))


class Bits:
    def __init__(self, data):
        self.number, self.left = int.from_bytes(data, "little"), 8 * len(data)

    def take(self, count):
        self.number, taken = divmod(self.number, 1 << count)
        self.left -= count
        return taken

    def varint(self):
        byte = self.take(8)
        return byte if byte < 128 else byte - 128 + (self.varint() << 7)

    def zstd_frame(self, size):
        zstd, rest = ctypes.CDLL("libzstd.so.1"), self.number.to_bytes(self.left // 8, "little")
        length = zstd.ZSTD_findFrameCompressedSize(rest, ctypes.c_size_t(len(rest)))
        out = ctypes.create_string_buffer(size)
        assert (
            zstd.ZSTD_decompress(out, ctypes.c_size_t(size), rest, ctypes.c_size_t(length)) == size
        )
        self.take(8 * length)
        return out.raw


def patched(base, patch):
    width, data, bits = base.itemsize, tensor_bytes(base), Bits(patch)
    elements = [int.from_bytes(data[i : i + width], "little") for i in range(0, len(data), width)]
    total, lowest = bits.varint(), bits.varint()
    shift, mask = EXPONENTS.get(base.dtype, (0, 0))
    classes = [min(max((it >> shift & mask) - lowest, 0), 15) for it in elements]
    heads = []
    while sum(count for count, _ in heads) < total:
        heads.append((count := bits.varint(), bits.take(8) if count else 0))
    symbols = iter(bits.zstd_frame(total))
    for number, (count, scales) in enumerate(heads):
        members = [place for place, own in enumerate(classes) if own == number]
        g, s = divmod(scales, 16)
        for _ in range(count):
            c, d = divmod(next(symbols), 8)
            gap = (c << g) + bits.take(g) if c < 16 else (1 << g + c - 12) + bits.take(g + c - 12)
            f, e = STEP_CODES[d] if d < 7 else (0, 8 * width - s - 1)
            step = (f << s + 1) + bits.take(s + 1 + e)
            place, members = members[gap], members[gap + 1 :]
            elements[place] += (step // 2 + 1) * (-1) ** step
    return b"".join((it % 256**width).to_bytes(width, "little") for it in elements)


@pytest.mark.parametrize("step", [3, 4])
def test_the_documented_encoding_gives_the_same(step):
    (file,) = (RUN / str(step)).glob("*.safetensors")
    data = tensor_bytes(safetensors.torch.load_file(file)["__deltas__"])
    before, after = state_at(step - 1), state_at(step)
    index = data[-20 * len(before) :]
    for row, key in enumerate(sorted(before, key=lambda it: -before[it].itemsize)):
        size = int.from_bytes(index[20 * row + 16 :][:4], "little")
        payload, data = data[:size], data[size:]
        if 0 < size < before[key].nbytes:
            payload = patched(before[key], payload)
        assert (payload or tensor_bytes(before[key])) == tensor_bytes(after[key]), key
    assert data == index
