#include "analysis/statistics.h"

#include <array>
#include <cmath>

#include "analysis/numbers.h"
#include "analysis/slab_batch.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "interop/hub/side_files.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

Statistics measure_block(std::span<const double> numbers) {
  Statistics found;
  double squares = 0;
  for (const double number : numbers) {
    if (!std::isfinite(number)) {
      ++(std::isnan(number) ? found.nans : found.infinities);
      continue;
    }
    found.min = std::min(found.min, number);
    found.max = std::max(found.max, number);
    squares += number * number;
  }
  found.norm = std::sqrt(squares);
  if (std::isfinite(squares)) return found;
  found.norm = 0;  // The squares of large float64 numbers overflow.
  for (const double number : numbers)
    found.norm = std::isfinite(number) ? std::hypot(found.norm, number) : found.norm;
  return found;
}

Statistics measure_elements(const Elements& elements, size_t count) {
  const size_t parts = is_complex(elements.dtype) ? 2 : 1;
  std::array<double, 2 * kElementsPerBlock> wide{};
  Statistics found;
  for (size_t start = 0; start < count; start += kElementsPerBlock) {
    const std::span numbers(wide.data(), std::min(kElementsPerBlock, count - start) * parts);
    widen(elements.dtype, elements.at(start), numbers);
    found.add(measure_block(numbers));
  }
  return found;
}

class Measurer {
 public:
  Measurer(Source& source, const IoOptions& options)
      : room_(std::min(options.memory_budget / 2, 256 * kMiB)),
        threads_(Workload::plan(options, {}).threads),
        options_(options),
        batch_(source, room_) {
    options_.memory_budget = std::max(options.memory_budget / 2, kMiB);
  }

  void add(TensorId tensor, std::string_view key, Statistics& total) {
    const Shape& shape = batch_.spec(tensor).shape;
    if (volume(shape) == 0) return;
    const auto slab_elements = static_cast<int64_t>(room_ / batch_.element_bytes(tensor));
    for_each_slab(whole(shape), slab_elements, [&](const Box& slab) {
      if (!batch_.fits(tensor, slab)) flush();
      const Elements elements = batch_.add(tensor, key, slab);
      const auto count = static_cast<size_t>(volume(slab.shape));
      for (size_t start = 0; start < count; start += kElementsPerJob) {
        jobs_.push_back({&total,
                         {elements.dtype, elements.at(start)},
                         std::min(kElementsPerJob, count - start)});
      }
    });
  }

  void flush() {
    batch_.read(options_);
    parallel_for(jobs_.size(), threads_, [&](size_t i, size_t) {
      jobs_[i].result = measure_elements(jobs_[i].elements, jobs_[i].count);
    });
    for (const Job& job : jobs_) job.total->add(job.result);
    jobs_.clear();
  }

 private:
  struct Job {
    Statistics* total;
    Elements elements;
    size_t count;
    Statistics result{};
  };

  size_t room_;
  size_t threads_;
  IoOptions options_;
  SlabBatch batch_;
  std::vector<Job> jobs_;
};

}  // namespace

void Statistics::add(const Statistics& other) {
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  norm = std::hypot(norm, other.norm);
  nans += other.nans;
  infinities += other.infinities;
}

std::map<TensorId, Statistics> measure_tensors(Source& source, const Graph& part,
                                               const IoOptions& options) {
  const KeyIndex keys(part);
  std::map<TensorId, Statistics> found;
  uint64_t bytes = 0;
  for (const TensorId tensor : keys.tensors()) {
    if (is_opaque(part.tensors[tensor].stored_dtype)) continue;
    found[tensor] = {};
    bytes += part.tensors[tensor].stored_bytes();
  }
  hub::warn_of_weights_in_assets(source, "measured");
  if (options.expect) options.expect(bytes);
  Measurer measurer(source, options);
  for (auto& [tensor, total] : found) measurer.add(tensor, keys.key_of(tensor), total);
  measurer.flush();
  return found;
}

}  // namespace torchcairn
