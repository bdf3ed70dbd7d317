#include "engine/samples.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "layout/box.h"

namespace torchcairn {
namespace {

constexpr size_t kRunBytes = 32;

Sample sample_of(const Array& array, size_t most_runs) {
  const size_t bytes = volume(array.shape()) * element_size(array.dtype());
  const size_t run = std::min(std::bit_floor(bytes), kRunBytes);
  const size_t count = std::min(bytes / run, most_runs);
  size_t step = (bytes / run - 1) / std::max<size_t>(count - 1, 1);
  // A step that shares a factor with the rows' length would stay in a few columns.
  while (step > 1 && std::gcd(step, bytes / run) != 1) --step;
  return {&array, run, count, step * run};
}

}  // namespace

Samples::Samples(std::span<const Array* const> arrays, size_t runs_in_each) {
  for (size_t place = 0; place < arrays.size(); ++place) {
    arrays[place]->for_each_part([&](const Array& part) {
      if (part.address() == nullptr) return;
      const Sample sample = sample_of(part, runs_in_each);
      const auto alike = std::ranges::find_if(batches_, [&](const Batch& it) {
        return it.device == part.device() && it.samples[0].run == sample.run;
      });
      Batch& batch = alike != batches_.end() ? *alike : batches_.emplace_back();
      batch.device = part.device();
      batch.samples.push_back(sample);
      batch.places.push_back(place);
      batch.size += sample.bytes();
    });
  }
  for (Batch& batch : batches_) read(batch);
}

void Samples::read(Batch& batch) {
  if (batch.device != nullptr) {
    batch.bytes = batch.device->allocate_pinned(std::bit_ceil(batch.size));
    pending_.add(batch.device);
    batch.device->gather(batch.samples, batch.bytes.get());
    return;
  }
  const auto memory = std::make_shared<std::vector<std::byte>>(batch.size);
  batch.bytes = {memory, memory->data()};
  std::byte* out = batch.bytes.get();
  for (const Sample& sample : batch.samples) {
    const auto* first = static_cast<const std::byte*>(sample.array->address());
    for (size_t i = 0; i < sample.count; ++i, out += sample.run)
      std::memcpy(out, first + i * sample.step, sample.run);
  }
}

std::map<size_t, std::string> Samples::bytes_by_place() {
  pending_.wait();
  std::map<size_t, std::string> bytes;
  for (const Batch& batch : batches_) {
    auto place = batch.places.begin();
    batch.for_each([&](const Sample& sample, const std::byte* first) {
      bytes[*place++].append(reinterpret_cast<const char*>(first), sample.bytes());
    });
  }
  return bytes;
}

std::optional<size_t> Samples::first_difference(Samples& later) {
  std::map<size_t, std::string> others = later.bytes_by_place();
  for (const auto& [place, bytes] : bytes_by_place()) {
    if (bytes != others[place]) return place;
  }
  return std::nullopt;
}

void Samples::for_each(const Visit& visit) {
  pending_.wait();
  for (const Batch& batch : batches_) batch.for_each(visit);
}

void Samples::for_each_on_host(const Visit& visit) const {
  for (const Batch& batch : batches_) {
    if (batch.device == nullptr) batch.for_each(visit);
  }
}

void Samples::Batch::for_each(const Visit& visit) const {
  const std::byte* next = bytes.get();
  for (const Sample& sample : samples) visit(sample, std::exchange(next, next + sample.bytes()));
}

}  // namespace torchcairn
