#include "serving/host_copy.h"

#include <cstring>
#include <deque>

#include "base/dtype.h"
#include "base/parallel.h"
#include "base/text.h"
#include "engine/array_copy.h"
#include "engine/range_check.h"
#include "format/deltas.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// Huge pages are far quicker to fill, but a mapping for each small tensor would be too many.
HostMemory memory_for(size_t size) {
  if (size >= kBlockSize) return allocate_pages(size);
  const auto bytes = std::make_shared<std::vector<std::byte>>(size);
  return {bytes, bytes->data()};
}

}  // namespace

std::pair<uint64_t, uint64_t> HostCopy::Part::range_of(const Box& region) const {
  Shape corner = translate(region, box.origin, Shape(box.origin.size())).origin;
  const Shape strides = dense_strides(box.shape);
  const uint64_t first = offset_of(corner, strides);
  for (size_t axis = 0; axis < corner.size(); ++axis) corner[axis] += region.shape[axis] - 1;
  return {first * element_size(dtype), (offset_of(corner, strides) + 1) * element_size(dtype)};
}

std::byte* HostCopy::Part::find(const Box& other, DType type, uint64_t first, uint64_t last) const {
  const bool has_it = box == other && dtype == type && begin <= first && last <= end;
  return has_it ? memory.get() + (first - begin) : nullptr;
}

HostCopy::Parts HostCopy::lay_out(Source& source, std::span<const ReadRequest> requests) {
  std::map<TensorId, std::pair<std::string, std::vector<Box>>> wanted;
  for (const ReadRequest& request : requests) {
    auto& [key, boxes] = wanted[request.tensor];
    key = request.key;
    for (const Block& block : request.blocks) boxes.push_back(block.box);
  }
  auto* const native = dynamic_cast<NativeSource*>(&source);
  Parts parts;
  for (const auto& [tensor, needs] : wanted) {
    const auto& [key, boxes] = needs;
    const DType dtype = source.graph().tensors[tensor].stored_dtype;
    const std::vector<Box> pieces =
        native != nullptr ? native->stored_boxes(tensor) : std::vector<Box>();
    for (const Box& box : pieces.empty() ? boxes : pieces) {
      const uint64_t size = volume(box.shape) * element_size(dtype);
      Part part{box, dtype, size, 0, !pieces.empty(), key};
      for (const Box& other : boxes) {
        const std::optional<Box> common = intersect(box, other);
        if (!common) continue;
        const auto [first, last] = part.range_of(*common);
        part.begin = std::min(part.begin, first / kBlockSize * kBlockSize);
        part.end = std::max(part.end, std::min(chunk_count(last, kBlockSize) * kBlockSize, size));
      }
      if (part.begin < part.end) parts[tensor].push_back(std::move(part));
    }
  }
  return parts;
}

std::set<TensorId> HostCopy::allocate(Parts& next) const {
  std::set<TensorId> known;
  for (auto& [tensor, parts] : next) {
    const auto old = parts_.find(tensor);
    size_t found = 0;
    for (Part& part : parts) {
      for (const Part& earlier : old == parts_.end() ? std::span<const Part>() : old->second) {
        std::byte* const place = earlier.find(part.box, part.dtype, part.begin, part.end);
        if (place == nullptr || !part.is_stored_so) continue;
        if (earlier.end - earlier.begin == part.end - part.begin) {
          part.memory = earlier.memory;
        } else {
          part.memory = memory_for(part.end - part.begin);
          std::memcpy(part.memory.get(), place, part.end - part.begin);
        }
        ++found;
        break;
      }
      if (!part.memory) part.memory = memory_for(part.end - part.begin);
    }
    if (found == parts.size()) known.insert(tensor);
  }
  return known;
}

void HostCopy::read(Source& source, const Parts& parts, const std::function<void()>& before_writing,
                    const IoOptions& options) {
  std::vector<NativeSource::StoredRange> ranges;
  std::vector<ReadRequest> requests;
  std::deque<HostArray> arrays;
  for (const auto& [tensor, own] : parts) {
    for (const auto& [box, dtype, begin, end, is_stored_so, key, memory] : own) {
      if (is_stored_so) {
        ranges.push_back({tensor, key, box, begin, {memory.get(), end - begin}});
      } else {
        requests.push_back({tensor,
                            key,
                            &arrays.emplace_back(memory.get(), dtype, box.shape),
                            {{box, Shape(box.shape.size())}}});
      }
    }
  }
  const Source::Reading read_ranges =
      ranges.empty() ? [] {} : dynamic_cast<NativeSource&>(source).prepare_ranges(ranges, options);
  before_writing();
  read_ranges();
  if (!requests.empty()) source.read(requests, options);
}

void HostCopy::fetch(Source& source, std::span<const ReadRequest> requests,
                     const IoOptions& options) {
  Parts next = lay_out(source, requests);
  const std::set<TensorId> known = allocate(next);
  auto* const native = dynamic_cast<NativeSource*>(&source);
  Parts unknown = next;
  const bool is_same = native != nullptr && native->summary().save_id == save_id_;
  if (is_same)
    std::erase_if(unknown, [&](const auto& parts) { return known.contains(parts.first); });
  const auto forget = [&] {
    parts_.clear();
    save_id_ = identity_ = "";
  };
  const auto read_all = [&] { read(source, unknown, forget, options); };
  const auto read_base = [&](const PieceBytes& bytes) {
    for (const Part& part : next.at(bytes.piece->tensor)) {
      const std::byte* const base =
          part.find(bytes.piece->box, part.dtype, bytes.offset, bytes.offset + bytes.out.size());
      if (base != nullptr && base != bytes.out.data())
        std::memcpy(bytes.out.data(), base, bytes.out.size());
    }
  };
  if (native != nullptr && !is_same) {
    native->read_resting_on({identity_, known, read_base}, read_all);
  } else {
    read_all();
  }
  parts_ = std::move(next);
  if (native == nullptr) return;
  save_id_ = native->summary().save_id;
  identity_ = native->summary().identity();
}

void HostCopy::check_range(DType narrow) const {
  for (const auto& [tensor, parts] : parts_) {
    for (const Part& part : parts) {
      if (part.dtype != narrow && is_floating(part.dtype))
        check_none_overflows(part.key, {part.memory.get(), part.end - part.begin}, part.dtype,
                             narrow);
    }
  }
}

void HostCopy::fill(std::span<const ReadRequest> requests, const IoOptions& options) const {
  std::deque<HostArray> arrays;
  std::vector<ArrayCopy> copies;
  const auto add_copies = [&](const ReadRequest& request, const Block& block) {
    const auto own = parts_.find(request.tensor);
    int64_t covered = 0;
    for (const Part& part : own == parts_.end() ? std::span<const Part>() : own->second) {
      const std::optional<Box> common = intersect(part.box, block.box);
      if (!common) continue;
      const auto [first, last] = part.range_of(*common);
      std::byte* const data = part.find(part.box, part.dtype, first, last);
      if (data == nullptr) continue;
      const HostView view{data, part.dtype, dense_strides(part.box.shape)};
      const Box place = translate(*common, block.box.origin, block.local_origin);
      copies.push_back({&arrays.emplace_back(view, common->shape),
                        request.array,
                        {whole(common->shape), place.origin}});
      covered += volume(common->shape);
    }
    if (covered >= volume(block.box.shape)) return;
    throw InvalidArgumentError(
        formatted("{} of {} has not been fetched", box_text(block.box), key_text(request.key)));
  };
  for (const ReadRequest& request : requests) {
    for (const Block& block : request.blocks) add_copies(request, block);
  }
  const size_t threads = Workload::plan(options, {}).threads;
  std::vector<std::vector<ArrayCopy>> lanes(threads);
  std::vector<int64_t> loads(threads);
  for (ArrayCopy& copy : copies) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += volume(copy.block.box.shape);
    lanes[lightest - loads.begin()].push_back(std::move(copy));
  }
  parallel_for(threads, threads, [&](size_t lane, size_t) { copy_arrays(lanes[lane], options); });
}

}  // namespace torchcairn
