// A checksum by which ranks compare their replicas. None is stored.
//
// A slice's bytes, in row-major order, are rows of signed 32-bit words. Each word is multiplied by
// a factor for its column and one for its row, and all are added up, modulo 2^64. Slices that
// differ have one checksum with a chance of about 2^-31. As the sum is linear, threads and devices
// can each take any part of it, and a device needs only multiplication and addition.
#pragma once

#include "engine/tensor_slice.h"

namespace torchcairn {

constexpr size_t kChecksumColumns = 4096;
constexpr size_t kChecksumRowBytes = kChecksumColumns * sizeof(int32_t);

std::span<const int32_t, kChecksumColumns> checksum_column_factors();

// One for each slice, wherever it lies and whatever its strides.
std::vector<uint64_t> checksums_of(std::span<const TensorSlice* const> slices, IoOptions options);

// Spreads the bits of a number over all 64.
uint64_t scrambled(uint64_t number);

}  // namespace torchcairn
