#include "restore/shared_memory.h"

#include <algorithm>

#include "engine/pieced_array.h"
#include "format/hash.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

// More tensors than this whose spans cross are tried together, rather than told apart in pairs.
constexpr size_t kMostCrossing = 64;

// An array that a read fills.
struct Filled {
  const TensorRead* read = nullptr;
  const Array* array = nullptr;
  const Block* part = nullptr;  // If the array is only this part of the live tensor.
  Footprint footprint{};
  uintptr_t end = 0;

  uint64_t stride(size_t axis) const {
    return footprint.strides[axis] * element_size(array->dtype());
  }

  // The bytes that it spans, leaving out the axes that step by a multiple of `period`.
  uint64_t span(uint64_t period = 0) const {
    uint64_t bytes = element_size(array->dtype());
    for (size_t axis = 0; axis < array->shape().size(); ++axis) {
      if (period == 0 || stride(axis) % period != 0)
        bytes += (array->shape()[axis] - 1) * stride(axis);
    }
    return bytes;
  }

  // No elements share memory if each axis steps over all that have shorter steps.
  bool may_overlap_itself() const {
    const Shape& shape = array->shape();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      uint64_t inner = element_size(array->dtype());
      for (size_t other = 0; other < shape.size(); ++other) {
        if (other != axis && stride(other) <= stride(axis))
          inner += (shape[other] - 1) * stride(other);
      }
      if (shape[axis] > 1 && stride(axis) < inner) return true;
    }
    return false;
  }
};

// As the columns of a fused matrix do, they keep to different parts of each period.
bool are_interleaved(const Filled& a, const Filled& b) {
  for (size_t axis = 0; axis < a.array->shape().size(); ++axis) {
    const uint64_t period = a.stride(axis);
    if (period == 0) continue;
    const uint64_t distance = (b.footprint.first - a.footprint.first) % period;
    if (a.span(period) <= distance && distance + b.span(period) <= period) return true;
  }
  return false;
}

std::vector<Filled> list_filled(const Match& match, const LiveState& live) {
  std::vector<Filled> all;
  const auto add = [&](const TensorRead& read, const Array& array, const Block* part) {
    std::optional<Footprint> footprint = array.footprint();
    if (!footprint || volume(array.shape()) == 0) return;
    Filled& filled = all.emplace_back(&read, &array, part, std::move(*footprint));
    filled.end = filled.footprint.first + filled.span();
  };
  const auto add_read = [&](const TensorRead& read) {
    const LiveTensor& tensor = live.tensors[read.live];
    const auto* pieced = dynamic_cast<const PiecedArray*>(tensor.array.get());
    if (pieced == nullptr) return add(read, *tensor.array, nullptr);
    for (size_t i = 0; i < pieced->parts().size(); ++i)
      add(read, *pieced->parts()[i].array, &tensor.sharding->blocks.at(i));
  };
  for (const TensorRead& read : match.reads) {
    if (read.destination == Destination::kInPlace) add_read(read);
  }
  std::ranges::for_each(match.copied_in, add_read);
  std::ranges::sort(all, {}, [](const Filled& it) {
    return std::pair(reinterpret_cast<uintptr_t>(it.footprint.space), it.footprint.first);
  });
  return all;
}

// `group` is in order of address.
bool may_share_memory(std::span<const Filled> group) {
  if (group.size() > kMostCrossing) return true;
  for (size_t i = 0; i < group.size(); ++i) {
    if (group[i].may_overlap_itself()) return true;
    for (const Filled& later : group.subspan(i + 1)) {
      if (later.footprint.first < group[i].end && !are_interleaved(group[i], later)) return true;
    }
  }
  return false;
}

// Fills a copy of the group's memory, and sees who finds its own values there afterwards.
class Trial {
 public:
  Trial(const LiveState& live, Source& source, const RestoreRequest& request)
      : live_(live),
        source_(source),
        make_array_(request.make_array),
        io_{.memory_budget = request.options.io.memory_budget,
            .threads = request.options.io.threads},
        room_(io_.memory_budget / 8),
        keys_(source.graph_by_rank()) {}

  void run(std::span<const Filled> group, uintptr_t end, std::set<TensorId>& clashes) {
    constexpr uintptr_t kAlignment = 64;
    const uintptr_t start = group[0].footprint.first / kAlignment * kAlignment;
    const HostMemory memory = allocate_pages(end - start);
    std::vector<std::shared_ptr<Array>> twins;
    std::vector<std::string> saved;
    for (const Filled& filled : group) {
      Array& twin = *twins.emplace_back(
          filled.array->laid_over(memory.get() + (filled.footprint.first - start)));
      saved.push_back(hash_slabs(filled, [&](const Block& slab, const HostView& staged) {
        read(filled, slab.box, staged);
        copy_in(twin, {slab.local_origin, slab.box.shape}, staged);
      }));
    }
    for (size_t i = 0; i < group.size(); ++i) {
      const std::string found =
          hash_slabs(group[i], [&](const Block& slab, const HostView& staged) {
            copy_out(*twins[i], {slab.local_origin, slab.box.shape}, staged);
          });
      if (found == saved[i]) continue;
      for (const Filled& other : group) {
        if (other.footprint.first < group[i].end && group[i].footprint.first < other.end)
          clashes.insert(other.read->live);
      }
    }
  }

 private:
  std::vector<Block> blocks_of(const Filled& filled) const {
    if (filled.part == nullptr) return live_.tensors[filled.read->live].blocks();
    return {{filled.part->box, whole(filled.part->box.shape).origin}};
  }

  // Of what `fill` puts in host memory for each slab.
  std::string hash_slabs(const Filled& filled,
                         const std::function<void(const Block&, const HostView&)>& fill) {
    const DType dtype = filled.array->dtype();
    std::string hashes;
    for (const Block& block : blocks_of(filled)) {
      for_each_slab(
          block.box, static_cast<int64_t>(room_ / element_size(dtype)), [&](const Box& box) {
            std::byte* staged = scratch_.reserve(room_);
            fill({box, translate(box, block.box.origin, block.local_origin).origin},
                 HostView::dense(staged, dtype, box.shape));
            hashes +=
                hash_of({reinterpret_cast<char*>(staged), volume(box.shape) * element_size(dtype)});
          });
    }
    return hashes;
  }

  // Through an array of the adapter's, which can convert dtypes.
  void read(const Filled& filled, const Box& box, const HostView& out) {
    const TensorId tensor = filled.read->saved;
    const auto array = make_array_(out.dtype, box.shape, Destination::kNew, nullptr, {});
    const ReadRequest request{
        tensor, keys_.key_of(tensor), array.get(), {{box, whole(box.shape).origin}}};
    source_.read({&request, 1}, io_);
    copy_out(*array, whole(box.shape), out);
  }

  const LiveState& live_;
  Source& source_;
  const ArrayFactory& make_array_;
  IoOptions io_;
  size_t room_;
  Scratch scratch_;
  KeyIndex keys_;
};

}  // namespace

std::set<TensorId> find_clashes(const Match& match, const LiveState& live, Source& source,
                                const RestoreRequest& request) {
  const std::vector<Filled> all = list_filled(match, live);
  std::set<TensorId> clashes;
  std::optional<Trial> trial;
  for (auto first = all.begin(), last = first; first != all.end(); first = last) {
    uintptr_t end = first->end;
    for (; last != all.end() && last->footprint.space == first->footprint.space &&
           last->footprint.first < end;
         ++last) {
      end = std::max(end, last->end);
    }
    if (!may_share_memory({first, last})) continue;
    if (!trial) trial.emplace(live, source, request);
    trial->run({first, last}, end, clashes);
  }
  return clashes;
}

}  // namespace torchcairn
