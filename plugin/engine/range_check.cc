#include "engine/range_check.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <limits>

#include "base/limits.h"
#include "base/parallel.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

float largest_number(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::kFloat8E4M3FNUZ: return 240;
    case DType::kFloat8E4M3FN:   return 448;
    case DType::kFloat8E5M2:
    case DType::kFloat8E5M2FNUZ: return 57344;
    case DType::kFloat16:        return 65504;
    case DType::kFloat8E8M0FNU:  return 0x1p127F;
    case DType::kBFloat16:       return 0x1.fep127F;
    default:                     return std::numeric_limits<float>::max();
      // clang-format on
  }
}

// Without their signs, floating-point numbers are in the order of their bits.
template <typename Bits>
bool has_between(Bytes elements, Bits limit, Bits infinity) {
  Bits found = 0;
  for (size_t offset = 0; offset < elements.size(); offset += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &elements[offset], sizeof bits);
    bits &= std::numeric_limits<Bits>::max();
    found |= static_cast<Bits>(bits > limit) & static_cast<Bits>(bits < infinity);
  }
  return found != 0;
}

bool has_finite_beyond(Bytes elements, DType dtype, float limit) {
  const auto bits = std::bit_cast<int32_t>(limit);
  if (dtype == DType::kFloat64)
    return has_between<int64_t>(elements, std::bit_cast<int64_t>(double{limit}),
                                int64_t{0x7FF} << 52);
  if (dtype == DType::kFloat32) return has_between<int32_t>(elements, bits, 0x7F800000);
  if (dtype == DType::kBFloat16)
    return has_between(elements, static_cast<int16_t>(bits >> 16), int16_t{0x7F80});
  const int32_t as_half = std::min((bits >> 13) - (112 << 10), 0x7C00);
  return has_between(elements, static_cast<int16_t>(as_half), int16_t{0x7C00});
}

// A device knows that for nearly all, and spares them the way to the host.
bool is_surely_within(const Array& array, float limit) {
  bool is_within = array.device() != nullptr;
  array.for_each_part([&](const Array& part) {
    Device* const device = part.device();
    is_within =
        is_within && device != nullptr && device->holds(part) && device->is_within(part, limit);
  });
  return is_within;
}

}  // namespace

std::vector<bool> exceed_stored_dtypes(std::span<const TensorSlice> slices,
                                       const IoOptions& options) {
  constexpr size_t kBytesOfJob = 8 * kMiB;
  std::vector<std::pair<size_t, TensorSlice>> jobs;
  for (size_t i = 0; i < slices.size(); ++i) {
    if (is_surely_within(*slices[i].array, largest_number(slices[i].stored_dtype))) continue;
    TensorSlice wide = slices[i];
    wide.stored_dtype = wide.array->dtype();
    for_each_slab(wide.box, static_cast<int64_t>(kBytesOfJob / element_size(wide.stored_dtype)),
                  [&](const Box& slab) { jobs.emplace_back(i, wide.narrowed(slab)); });
  }
  const Workload workload = Workload::plan(options, {});
  std::deque<SliceStream> streams;
  for (size_t i = 0; i < workload.threads; ++i) streams.emplace_back(workload, [](auto) {});
  std::vector<std::atomic<bool>> exceed(slices.size());
  parallel_for(jobs.size(), workload.threads, [&](size_t job, size_t worker) {
    const auto& [i, slab] = jobs[job];
    streams[worker].add(std::array{&std::as_const(slab)}, [&](size_t, Bytes run) {
      if (has_finite_beyond(run, slab.stored_dtype, largest_number(slices[i].stored_dtype)))
        exceed[i] = true;
    });
  });
  return {exceed.begin(), exceed.end()};
}

}  // namespace torchcairn
