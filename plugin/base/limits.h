// Bounds on what a checkpoint may hold. They are far above real use, and keep a damaged or hostile
// file from costing unbounded time or memory. docs/internals/format.md lists them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchcairn {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;

constexpr size_t kMaxSectionBytes = 256 * kMiB;
constexpr size_t kMaxSections = 65536;
constexpr size_t kMaxFields = 32'000'000;  // In a section, with each integer of a packed list.
constexpr size_t kMaxVertices = 4'000'000;
constexpr size_t kMaxFiles = 4'000'000;
// Of a data file, and its table of hashes too. The safetensors library reads no longer one.
constexpr size_t kMaxHeaderBytes = 100'000'000;
constexpr size_t kMaxGraphDepth = 200;
constexpr size_t kMaxValueDepth = 32;
constexpr size_t kMaxKeyBytes = 256 * kMiB;  // Of all keys together.
constexpr size_t kMaxTensorRank = 64;
constexpr size_t kMaxPiecesPerTensor = 2'000'000;
constexpr int64_t kMaxTensorElements = int64_t{1} << 56;
constexpr int64_t kMaxMeshSize = int64_t{1} << 20;

}  // namespace torchcairn
