#include "engine/range_check.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <limits>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// From here on, numbers round to more than the type's largest. Infinite for a type that holds all.
double first_too_large(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::kFloat8E4M3FNUZ: return 248;
    case DType::kFloat8E4M3FN:   return 0x1.d00002p8;  // 464 itself rounds down.
    case DType::kFloat8E5M2:
    case DType::kFloat8E5M2FNUZ: return 61440;
    case DType::kFloat16:
    case DType::kComplex32:      return 65520;
    case DType::kFloat8E8M0FNU:  return 0x1.8p127;
    case DType::kBFloat16:       return 0x1.ffp127;
    case DType::kFloat32:
    case DType::kComplex64:      return 0x1.ffffffp127;
    default:                     return std::numeric_limits<double>::infinity();
      // clang-format on
  }
}

// Without their signs, floating-point numbers are in the order of their bits.
template <typename Bits>
bool has_between(Bytes elements, Bits limit, Bits infinity) {
  const auto is_between = [&](size_t offset) {
    Bits bits = 0;
    std::memcpy(&bits, &elements[offset], sizeof bits);
    bits &= std::numeric_limits<Bits>::max();
    return static_cast<Bits>(bits >= limit) & static_cast<Bits>(bits < infinity);
  };
  constexpr size_t kBlock = 256;  // The compiler vectorizes only a loop of a known length.
  Bits found = 0;
  size_t done = 0;
  for (; done + kBlock <= elements.size(); done += kBlock) {
    for (size_t i = 0; i < kBlock / sizeof(Bits); ++i) found |= is_between(done + i * sizeof(Bits));
  }
  for (; done < elements.size(); done += sizeof(Bits)) found |= is_between(done);
  return found != 0;
}

// A device knows that for nearly all, and spares them the way to the host.
bool is_surely_within(const Array& array, double limit) {
  bool is_within = array.device() != nullptr;
  array.for_each_part([&](const Array& part) {
    Device* const device = part.device();
    is_within =
        is_within && device != nullptr && device->holds(part) && device->is_within(part, limit);
  });
  return is_within;
}

}  // namespace

// The limit is rounded up to the bits of `dtype`.
bool would_overflow(Bytes elements, DType dtype, DType narrow) {
  const double limit = first_too_large(narrow);
  if (dtype == DType::kFloat64 || dtype == DType::kComplex128)
    return has_between<int64_t>(elements, std::bit_cast<int64_t>(limit), int64_t{0x7FF} << 52);
  if (limit > std::numeric_limits<float>::max()) return false;
  const auto bits = std::bit_cast<int32_t>(static_cast<float>(limit));
  if (dtype == DType::kFloat32) return has_between<int32_t>(elements, bits, 0x7F800000);
  if (dtype == DType::kBFloat16)
    return has_between(elements, static_cast<int16_t>((bits + 0xFFFF) >> 16), int16_t{0x7F80});
  const int32_t as_half = std::min(((bits + 0x1FFF) >> 13) - (112 << 10), 0x7C00);
  return dtype == DType::kFloat16 &&
         has_between(elements, static_cast<int16_t>(as_half), int16_t{0x7C00});
}

void check_none_overflows(std::string_view key, Bytes elements, DType dtype, DType narrow) {
  if (!would_overflow(elements, dtype, narrow)) return;
  throw UnsupportedError(
      formatted("{} has values that are too large for {}. Choose a wider dtype, or exclude it",
                quote(key), dtype_name(narrow)));
}

std::vector<bool> exceed_stored_dtypes(std::span<const TensorSlice> slices,
                                       const IoOptions& options) {
  constexpr size_t kBytesOfJob = 8 * kMiB;
  std::vector<std::pair<size_t, TensorSlice>> jobs;
  for (size_t i = 0; i < slices.size(); ++i) {
    if (is_surely_within(*slices[i].array, first_too_large(slices[i].stored_dtype))) continue;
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
      if (would_overflow(run, slab.stored_dtype, slices[i].stored_dtype)) exceed[i] = true;
    });
  });
  return {exceed.begin(), exceed.end()};
}

}  // namespace torchcairn
