#pragma once

#include <map>

#include "engine/array.h"

namespace torchcairn {

// A few runs of the bytes of dense arrays, as they were at one moment. Many kernels move no version
// counter, and these tell of any update to most of an array's elements.
class Samples {
 public:
  using Visit = std::function<void(const Sample&, const std::byte* its_bytes)>;

  // On a device it only queues the reading.
  Samples(std::span<const Array* const> arrays, size_t runs_in_each);

  // Has the caller's further work on devices wait for the reading.
  void hold_back_caller() const { pending_.hold_back_caller(); }
  // The place among the arrays of one that `later` has otherwise, on whichever device.
  std::optional<size_t> first_difference(Samples& later);
  void for_each(const Visit& visit);
  // Waits for no device.
  void for_each_on_host(const Visit& visit) const;

 private:
  // What one call of Device::gather() can take.
  struct Batch {
    Device* device = nullptr;
    std::vector<Sample> samples;
    std::vector<size_t> places;
    size_t size = 0;
    HostMemory bytes;

    void for_each(const Visit& visit) const;
  };

  void read(Batch& batch);
  std::map<size_t, std::string> bytes_by_place();

  std::vector<Batch> batches_;
  PendingCopies pending_;
};

}  // namespace torchcairn
