"""Other encodings of the difference between two versions of bfloat16 weights, and its entropy."""

import torch
import zstd
from fireworks_delta_compression import delta_compress

from fine_tuning import Weights


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().view(torch.int16)


def _pairs(before: torch.Tensor, after: torch.Tensor) -> int:
    """An index of four bytes, and the new value."""
    return 6 * int((_bits(before) != _bits(after)).sum())


def _xor_and_zstd(before: torch.Tensor, after: torch.Tensor) -> int:
    return len(zstd.compress((_bits(before) ^ _bits(after)).numpy().tobytes(), 1, 1))


def _arc_v3(before: torch.Tensor, after: torch.Tensor) -> int:
    return int(delta_compress(src=before, dst=after, compression_format="arc_v3")[0].nbytes)


def _entropy(before: Weights, after: Weights) -> float:
    """In bytes: of each element's signed step, given its old exponent, over the whole model."""
    counts = torch.zeros(256, 1 << 16, dtype=torch.int64)
    for key, tensor in before.items():
        old = _bits(tensor).int()
        symbols = (old >> 7 & 0xFF) << 16 | (_bits(after[key]) - old) & 0xFFFF
        counts.view(-1).index_add_(0, symbols, torch.ones(1, dtype=torch.int64).expand(len(old)))
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1).double()
    return float(-torch.xlogy(counts, shares).sum() / torch.tensor(256.0).log())


def sizes_of(before: Weights, after: Weights) -> dict[str, float]:
    encodings = {"pairs": _pairs, "XOR and zstd": _xor_and_zstd, "arc_v3": _arc_v3}
    sizes: dict[str, float] = {
        name: sum(encode(before[key], after[key]) for key in before)
        for name, encode in encodings.items()
    }
    return sizes | {"entropy": _entropy(before, after)}
