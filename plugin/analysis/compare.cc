#include "analysis/compare.h"

#include <array>
#include <cmath>
#include <cstring>

#include "analysis/numbers.h"
#include "analysis/slab_batch.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

// kParts is 2 for complex numbers.
template <typename Real, size_t kParts>
struct Element {
  const Real* parts;

  Real magnitude() const { return kParts == 1 ? std::abs(*parts) : std::hypot(parts[0], parts[1]); }

  // Zero between two NaNs, and between equal infinities.
  Real distance(Element other) const {
    std::array<Real, 2> gaps{};
    for (size_t i = 0; i < kParts; ++i) {
      const Real a = parts[i];
      const Real b = other.parts[i];
      if (a != b && !(std::isnan(a) && std::isnan(b))) gaps[i] = a - b;
    }
    return Element{gaps.data()}.magnitude();
  }
};

bool same_bits(const Elements& a, const Elements& b, size_t start, size_t count) {
  return a.dtype == b.dtype && std::memcmp(a.at(start), b.at(start), count * a.size) == 0;
}

template <typename Real, size_t kParts>
Difference compare_numbers(const Elements& a, const Elements& b, size_t count,
                           const Tolerance& tolerance) {
  const bool by_bits = tolerance.is_exact() && a.dtype == b.dtype;
  std::array<Real, kElementsPerBlock * kParts> wide_a{};
  std::array<Real, kElementsPerBlock * kParts> wide_b{};
  Difference difference;
  for (size_t start = 0; start < count; start += kElementsPerBlock) {
    const size_t length = std::min(kElementsPerBlock, count - start);
    if (same_bits(a, b, start, length)) continue;
    widen(a.dtype, a.at(start), std::span<Real>(wide_a.data(), length * kParts));
    widen(b.dtype, b.at(start), std::span<Real>(wide_b.data(), length * kParts));
    for (size_t i = 0; i < length; ++i) {
      const Element<Real, kParts> element{&wide_a[i * kParts]};
      const Real distance = element.distance({&wide_b[i * kParts]});
      const bool agrees =
          distance == 0
              ? !by_bits || same_bits(a, b, start + i, 1)
              : std::isfinite(distance) &&
                    distance <= tolerance.absolute + tolerance.relative * element.magnitude();
      if (agrees) continue;
      difference.add({1, static_cast<double>(distance), static_cast<int64_t>(start + i)});
    }
  }
  return difference;
}

Difference compare_bits(const Elements& a, const Elements& b, size_t count) {
  Difference difference;
  if (same_bits(a, b, 0, count)) return difference;
  for (size_t i = 0; i < count; ++i) {
    if (!same_bits(a, b, i, 1)) difference.add({1, 0, static_cast<int64_t>(i)});
  }
  return difference;
}

// Gathers slabs of many tensors, so that small ones are read together.
class Comparer {
 public:
  Comparer(Source& first, Source& second, const Tolerance& tolerance, const IoOptions& options)
      : tolerance_(tolerance),
        threads_(Workload::plan(options, {}).threads),
        room_(std::min(options.memory_budget / 4, 256 * kMiB)),
        options_(options),
        first_(first, room_),
        second_(second, room_) {
    options_.memory_budget = std::max(options.memory_budget / 2, kMiB);
  }

  void add(TensorPair& pair) {
    const Shape& shape = first_.spec(pair.first).shape;
    if (volume(shape) == 0) return;
    const size_t widest =
        std::max(first_.element_bytes(pair.first), second_.element_bytes(pair.second));
    int64_t done = 0;
    for_each_slab(whole(shape), static_cast<int64_t>(room_ / widest), [&](const Box& slab) {
      if (!first_.fits(pair.first, slab) || !second_.fits(pair.second, slab)) flush();
      const Elements a = first_.add(pair.first, pair.key, slab);
      const Elements b = second_.add(pair.second, pair.key, slab);
      const auto count = static_cast<size_t>(volume(slab.shape));
      for (size_t start = 0; start < count; start += kElementsPerJob) {
        const size_t length = std::min(kElementsPerJob, count - start);
        jobs_.push_back({&pair, {a.dtype, a.at(start)}, {b.dtype, b.at(start)}, done, length});
        done += static_cast<int64_t>(length);
      }
    });
  }

  void flush() {
    first_.read(options_);
    second_.read(options_);
    parallel_for(jobs_.size(), threads_, [&](size_t i, size_t) {
      Job& job = jobs_[i];
      job.result =
          compare_elements(job.a.dtype, job.a.data, job.b.dtype, job.b.data, job.count, tolerance_);
      job.result.at += job.start;
    });
    for (const Job& job : jobs_) job.pair->difference.add(job.result);
    jobs_.clear();
  }

 private:
  struct Job {
    TensorPair* pair;
    Elements a;
    Elements b;
    int64_t start;  // In the tensor.
    size_t count;
    Difference result{};
  };

  Tolerance tolerance_;
  size_t threads_;
  size_t room_;
  IoOptions options_;
  SlabBatch first_;
  SlabBatch second_;
  std::vector<Job> jobs_;
};

}  // namespace

void Difference::add(const Difference& later) {
  // A NaN counts as the largest difference of all.
  if (later.count > 0 && (count == 0 || (!(later.largest <= largest) && !std::isnan(largest)))) {
    largest = later.largest;
    at = later.at;
  }
  count += later.count;
}

std::optional<Difference> compare_values(const Value& a, const Value& b,
                                         const Tolerance& tolerance) {
  using Kind = Value::Kind;
  if (a.type() != b.type()) return std::nullopt;
  const auto compare = [&](DType dtype, auto first, auto second) {
    return compare_elements(dtype, reinterpret_cast<const std::byte*>(&first), dtype,
                            reinterpret_cast<const std::byte*>(&second), 1, tolerance);
  };
  const auto is_number = [](const Value& value) {
    return value.kind() == Kind::kInt || value.kind() == Kind::kDouble;
  };
  if (a.kind() == Kind::kInt && b.kind() == Kind::kInt)
    return compare(DType::kInt64, a.as_int(), b.as_int());
  if (is_number(a) && is_number(b)) return compare(DType::kFloat64, a.as_double(), b.as_double());
  if (a.kind() != Kind::kList || b.kind() != Kind::kList ||
      a.as_list().size() != b.as_list().size())
    return std::nullopt;
  Difference all;
  for (size_t i = 0; i < a.as_list().size(); ++i) {
    if (a.as_list()[i] == b.as_list()[i]) continue;
    const std::optional<Difference> one = compare_values(a.as_list()[i], b.as_list()[i], tolerance);
    if (!one) return std::nullopt;
    all.add(*one);
  }
  return all;
}

bool are_comparable(const TensorSpec& first, const TensorSpec& second) {
  const DType a = first.stored_dtype;
  const DType b = second.stored_dtype;
  return first.shape == second.shape &&
         (a == b || (!is_opaque(a) && !is_opaque(b) && is_complex(a) == is_complex(b)));
}

Difference compare_elements(DType first_dtype, const std::byte* first, DType second_dtype,
                            const std::byte* second, size_t count, const Tolerance& tolerance) {
  const Elements a{first_dtype, first};
  const Elements b{second_dtype, second};
  const auto exceeds_double = [](DType dtype) {
    return dtype == DType::kInt64 || dtype == DType::kUInt64;
  };
  if (is_opaque(a.dtype)) return compare_bits(a, b, count);
  if (is_complex(a.dtype)) return compare_numbers<double, 2>(a, b, count, tolerance);
  if (exceeds_double(a.dtype) || exceeds_double(b.dtype)) {
    return compare_numbers<long double, 1>(a, b, count, tolerance);
  }
  return compare_numbers<double, 1>(a, b, count, tolerance);
}

void compare_tensors(Source& first, Source& second, std::span<TensorPair> pairs,
                     const Tolerance& tolerance, const IoOptions& options) {
  Comparer comparer(first, second, tolerance, options);
  for (TensorPair& pair : pairs) comparer.add(pair);
  comparer.flush();
}

}  // namespace torchcairn
