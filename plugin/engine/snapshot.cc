#include "engine/snapshot.h"

#include <algorithm>
#include <cstring>

#include "base/limits.h"
#include "base/parallel.h"
#include "engine/pieced_array.h"
#include "engine/writer.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

// A block counts as full when no more than one such part of it is free.
constexpr size_t kPartsOfBlock = 512;

int64_t elements_in(size_t bytes, const TensorSlice& slice) {
  return static_cast<int64_t>(bytes / element_size(slice.stored_dtype));
}

Box in_array(const TensorSlice& slice, const Box& part) {
  return translate(part, whole(part.shape).origin, slice.local_origin);
}

// Null unless the slice is all of a dense array in host memory, as it is to be stored.
const std::byte* ready_bytes(const TensorSlice& slice) {
  const HostView* view = slice.array->host_view();
  const Shape& shape = slice.array->shape();
  if (view == nullptr || view->dtype != slice.stored_dtype || shape != slice.box.shape)
    return nullptr;
  int64_t length = 1;
  for (size_t axis = shape.size(); axis > 0; length *= shape[--axis]) {
    if (shape[axis - 1] != 1 && view->strides[axis - 1] != length) return nullptr;
  }
  return view->data;
}

// Those on devices are cut as they will be stored, so that the device gathers their columns, and
// few lie across blocks.
std::vector<TensorSlice> with_device_slices_cut(std::vector<TensorSlice> slices) {
  const auto is_on_host = [](const TensorSlice& it) { return it.array->device() == nullptr; };
  if (std::ranges::all_of(slices, is_on_host)) return slices;
  std::vector<TensorSlice> cut;
  cut.reserve(slices.size());
  for (TensorSlice& slice : slices) {
    if (is_on_host(slice)) {
      cut.push_back(std::move(slice));
    } else {
      std::ranges::move(cut_into_pieces({std::move(slice)}), std::back_inserter(cut));
    }
  }
  return cut;
}

}  // namespace

void Snapshot::copy_unsteady(std::vector<TensorSlice> slices) {
  start(std::move(slices), memory_.unsteady_pages, [](const TensorSlice&) {});
  pending_.hold_back_caller();
}

void Snapshot::copy_steady(std::vector<TensorSlice> slices, const Look& look) {
  start(std::move(slices), memory_.steady_pages, look);
  pending_.wait();
}

std::vector<TensorSlice> Snapshot::take_copies() {
  for (size_t i = 0; i < slices_.size(); ++i) {
    TensorSlice& slice = slices_[i];
    if (!copies_[i])
      copies_[i] = std::make_shared<HostArray>(places_[i], slice.stored_dtype, slice.box.shape);
    slice.array = copies_[i].get();
    std::ranges::fill(slice.local_origin, 0);
  }
  return std::move(slices_);
}

void Snapshot::read_element(size_t slice, const Shape& point, std::byte* out) const {
  const DType dtype = slices_[slice].stored_dtype;
  if (copies_[slice]) {
    const Shape one(point.size(), 1);
    copy_out(*copies_[slice], {point, one}, HostView::dense(out, dtype, one));
    return;
  }
  int64_t offset = 0;
  for (size_t axis = 0; axis < point.size(); ++axis)
    offset = offset * slices_[slice].box.shape[axis] + point[axis];
  std::memcpy(out, places_[slice] + offset * element_size(dtype), element_size(dtype));
}

void Snapshot::start(std::vector<TensorSlice> slices, Scratch& pages, const Look& look) {
  constexpr size_t kLargestSlab = 32 * kMiB;
  constexpr size_t kSmallestJob = kMiB;
  struct Job {
    std::vector<size_t> slices;
    std::optional<Box> slab{};  // Of a large one.
  };
  const size_t first = slices_.size();
  const auto cut = baseline_ != nullptr ? cut_into_pieces : with_device_slices_cut;
  std::ranges::move(cut(std::move(slices)), std::back_inserter(slices_));
  size_t page_bytes = 0;
  std::vector<const TensorSlice*> compared;
  for (const TensorSlice& slice : std::span(slices_).subspan(first)) {
    if (goes_to_baseline(slice)) {
      compared.push_back(&slice);
    } else {
      (slice.array->device() == nullptr ? page_bytes : pinned_total_) +=
          aligned_size(slice.bytes());
    }
  }
  if (baseline_ != nullptr) baseline_->make_room(compared, threads_);
  copies_.resize(slices_.size());
  places_.resize(slices_.size());
  std::byte* free_pages = pages.reserve(page_bytes);

  std::vector<Job> jobs;
  size_t job_bytes = kSmallestJob;
  for (size_t i = first; i < slices_.size(); ++i) {
    const TensorSlice& slice = slices_[i];
    if (slice.array->device() != nullptr) {
      copies_[i] = start_download(slice);
      continue;
    }
    const size_t size = slice.bytes();
    if (!goes_to_baseline(slice))
      places_[i] = std::exchange(free_pages, free_pages + aligned_size(size));
    if (size > kLargestSlab && !goes_to_baseline(slice)) {
      for_each_slab(whole(slice.box.shape), elements_in(kLargestSlab, slice),
                    [&](const Box& slab) { jobs.push_back({{i}, slab}); });
    } else {
      if (job_bytes >= kSmallestJob) {
        jobs.emplace_back();
        job_bytes = 0;
      }
      jobs.back().slices.push_back(i);
    }
    job_bytes += size;
  }
  parallel_for(jobs.size(), threads_, [&](size_t number, size_t worker) {
    const Job& job = jobs[number];
    for (const size_t i : job.slices) {
      look(slices_[i]);
      if (goes_to_baseline(slices_[i])) {
        places_[i] = baseline_->take(slices_[i], worker);
      } else {
        copy_on_host(i, job.slab ? &*job.slab : nullptr);
      }
      look(slices_[i]);
    }
  });
}

void Snapshot::copy_on_host(size_t index, const Box* slab) const {
  const TensorSlice& slice = slices_[index];
  if (const std::byte* ready = slab == nullptr ? ready_bytes(slice) : nullptr) {
    std::memcpy(places_[index], ready, slice.bytes());
    return;
  }
  const Box part = slab != nullptr ? *slab : whole(slice.box.shape);
  const auto copy = HostView::dense(places_[index], slice.stored_dtype, slice.box.shape);
  copy_out(*slice.array, in_array(slice, part), copy.from(part.origin));
}

std::shared_ptr<Array> Snapshot::start_download(const TensorSlice& slice) {
  throw_if_cancelled();
  const Box all = whole(slice.box.shape);
  std::vector<PiecedArray::Part> parts;
  // What does not fit is cut, and goes on in the next block.
  const std::function<void(const Box&)> place = [&](const Box& part) {
    const size_t size = volume(part.shape) * element_size(slice.stored_dtype);
    while (size > block_.size() &&
           block_.size() <= std::max<size_t>(block_size_ / kPartsOfBlock, 64)) {
      block_ = memory_.pinned->block(next_block_++, std::max(pinned_total_, pinned_expected_),
                                     *slice.array->device());
      block_size_ = block_.size();
    }
    if (size > block_.size()) {
      for_each_slab(part, elements_in(block_.size(), slice), place);
    } else {
      parts.push_back({part, download_part(slice, part)});
    }
  };
  place(all);
  if (parts.size() == 1) return parts[0].array;
  std::shared_ptr<Array> first = parts[0].array;
  return std::make_shared<PiecedArray>(all.shape, std::move(first), std::move(parts));
}

std::shared_ptr<Array> Snapshot::download_part(const TensorSlice& slice, const Box& part) {
  auto copy = std::make_shared<HostArray>(block_.data(), slice.stored_dtype, part.shape);
  block_ = block_.subspan(aligned_size(volume(part.shape) * element_size(slice.stored_dtype)));
  for_each_slab(whole(part.shape), elements_in(device_budget_, slice), [&](const Box& slab) {
    start_copy_out(*slice.array,
                   in_array(slice, translate(slab, whole(part.shape).origin, part.origin)),
                   copy->host_view()->from(slab.origin), pending_);
  });
  return copy;
}

}  // namespace torchcairn
