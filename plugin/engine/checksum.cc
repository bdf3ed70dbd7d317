#include "engine/checksum.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>

#include "base/limits.h"
#include "base/parallel.h"
#include "engine/pieced_array.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

// A device takes longer to start its kernels than to hand over fewer bytes than this.
constexpr uint64_t kFewestBytesOnDevice = 64 * kKiB;
constexpr uint64_t kBytesOfJob = 8 * kMiB;

uint64_t row_factor(uint64_t row) { return scrambled(~row) | 1U; }

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)  // Clones are chosen before it starts.
__attribute__((target_clones("avx2", "default")))
#endif
uint64_t sum_of_words(const std::byte* data, const int32_t* factors, size_t count) {
  uint64_t sum = 0;
  for (size_t i = 0; i < count; ++i) {
    int32_t word = 0;
    std::memcpy(&word, data + i * sizeof word, sizeof word);
    sum += static_cast<uint64_t>(int64_t{word} * factors[i]);
  }
  return sum;
}

// The share of the bytes that start `offset` bytes into their slice.
uint64_t sum_of_bytes(Bytes bytes, uint64_t offset) {
  constexpr size_t kWord = sizeof(int32_t);
  uint64_t sum = 0;
  while (!bytes.empty()) {
    const size_t start = offset % kChecksumRowBytes;
    const int32_t* factors = &checksum_column_factors()[start / kWord];
    size_t size = std::min(bytes.size(), kChecksumRowBytes - start) / kWord * kWord;
    uint64_t in_row = 0;
    if (start % kWord == 0 && size > 0) {
      in_row = sum_of_words(bytes.data(), factors, size / kWord);
    } else {
      std::array<std::byte, kWord> padded{};
      size = std::min(bytes.size(), kWord - start % kWord);
      std::memcpy(&padded.at(start % kWord), bytes.data(), size);
      in_row = sum_of_words(padded.data(), factors, 1);
    }
    sum += in_row * row_factor(offset / kChecksumRowBytes);
    offset += size;
    bytes = bytes.subspan(size);
  }
  return sum;
}

// Consecutive bytes of a slice.
struct Slab {
  TensorSlice part;
  size_t slice = 0;
  uint64_t offset = 0;

  uint64_t lead() const { return offset % kChecksumRowBytes; }
  size_t rows() const { return (lead() + part.bytes() - 1) / kChecksumRowBytes + 1; }
};

// The same elements, in the array that really holds them.
TensorSlice in_own_array(TensorSlice slice) {
  const auto* pieced = dynamic_cast<const PiecedArray*>(slice.array);
  if (pieced == nullptr) return slice;
  const auto part = std::ranges::find(pieced->parts(), slice.box, &PiecedArray::Part::box);
  if (part == pieced->parts().end()) return slice;
  slice.array = part->array.get();
  std::ranges::fill(slice.local_origin, 0);
  return slice;
}

class Summation {
 public:
  Summation(size_t slices, IoOptions options) : sums_(slices), options_(std::move(options)) {}

  void add(size_t number, const TensorSlice& given) {
    const TensorSlice slice = in_own_array(given);
    Device* const device = slice.array->device();
    const bool stays =
        device != nullptr && device->holds(*slice.array) && slice.bytes() >= kFewestBytesOnDevice;
    // A device needs three times a slab for its temporaries.
    const uint64_t most = stays ? options_.memory_budget / 8 : kBytesOfJob;
    uint64_t offset = 0;
    for_each_slab(slice.box, static_cast<int64_t>(most / element_size(slice.stored_dtype)),
                  [&](const Box& box) {
                    auto& slabs = stays ? on_devices_ : on_host_;
                    offset += slabs.emplace_back(slice.narrowed(box), number, offset).part.bytes();
                  });
  }

  std::vector<uint64_t> run() && {
    sum_on_devices();
    sum_on_host();
    std::vector<uint64_t> checksums;
    for (const std::atomic<uint64_t>& sum : sums_) checksums.push_back(scrambled(sum));
    return checksums;
  }

 private:
  void sum_on_devices() {
    if (on_devices_.empty()) return;
    size_t rows = 0;
    for (const Slab& slab : on_devices_) rows += slab.rows();
    const HostMemory memory =
        on_devices_[0].part.array->device()->allocate_pinned(std::bit_ceil(rows * sizeof(int64_t)));
    std::span room(reinterpret_cast<int64_t*>(memory.get()), rows);
    std::vector<std::pair<const Slab*, std::span<int64_t>>> queued;
    PendingCopies pending;
    for (const Slab& slab : on_devices_) {
      throw_if_cancelled();
      const TensorSlice& part = slab.part;
      const std::span<int64_t> row_sums = room.first(slab.rows());
      room = room.subspan(slab.rows());
      pending.add(part.array->device());
      if (part.array->device()->sum_rows(*part.array, {part.local_origin, part.box.shape},
                                         slab.lead(), row_sums)) {
        queued.emplace_back(&slab, row_sums);
      } else {
        on_host_.push_back(slab);
      }
    }
    pending.wait();
    for (const auto& [slab, row_sums] : queued) {
      uint64_t row = slab->offset / kChecksumRowBytes;
      for (const int64_t sum : row_sums)
        sums_[slab->slice] += static_cast<uint64_t>(sum) * row_factor(row++);
    }
  }

  void sum_on_host() {
    std::vector<std::vector<Slab*>> jobs;
    uint64_t bytes = kBytesOfJob;
    for (Slab& slab : on_host_) {
      if (bytes >= kBytesOfJob) {
        jobs.emplace_back();
        bytes = 0;
      }
      jobs.back().push_back(&slab);
      bytes += slab.part.bytes();
    }
    const Workload workload = Workload::plan(options_, {});
    std::deque<SliceStream> streams;
    for (size_t i = 0; i < workload.threads; ++i) streams.emplace_back(workload, [](auto) {});
    parallel_for(jobs.size(), workload.threads, [&](size_t job, size_t worker) {
      std::vector<const TensorSlice*> parts;
      for (const Slab* slab : jobs[job]) parts.push_back(&slab->part);
      streams[worker].add(parts, [&](size_t i, Bytes run) {
        Slab& slab = *jobs[job][i];
        sums_[slab.slice] += sum_of_bytes(run, slab.offset);
        slab.offset += run.size();
      });
    });
  }

  std::vector<std::atomic<uint64_t>> sums_;
  IoOptions options_;
  std::vector<Slab> on_devices_;
  std::vector<Slab> on_host_;
};

}  // namespace

// The finaliser of SplitMix64.
uint64_t scrambled(uint64_t number) {
  number += 0x9e3779b97f4a7c15;
  number = (number ^ number >> 30U) * 0xbf58476d1ce4e5b9;
  number = (number ^ number >> 27U) * 0x94d049bb133111eb;
  return number ^ number >> 31U;
}

// The factors are odd, so that a change to a single word always shows.
std::span<const int32_t, kChecksumColumns> checksum_column_factors() {
  static const auto factors = [] {
    std::array<int32_t, kChecksumColumns> all{};
    for (size_t column = 0; column < all.size(); ++column)
      all.at(column) = static_cast<int32_t>(scrambled(column) | 1U);
    return all;
  }();
  return factors;
}

std::vector<uint64_t> checksums_of(std::span<const TensorSlice* const> slices, IoOptions options) {
  Workload::plan(options, {});  // Checks the budget.
  Summation summation(slices.size(), std::move(options));
  for (size_t i = 0; i < slices.size(); ++i) summation.add(i, *slices[i]);
  return std::move(summation).run();
}

}  // namespace torchcairn
