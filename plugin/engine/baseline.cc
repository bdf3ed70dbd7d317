#include "engine/baseline.h"

#include "base/parallel.h"
#include "engine/non_finite.h"
#include "format/deltas.h"
#include "format/patch.h"
#include "layout/box.h"
#include "storage/location.h"

namespace torchcairn {
namespace {

// Past this, a patch would save little, and the old values would take much memory.
size_t most_changes_among(size_t elements) { return elements / 3; }

MutableBytes block_of(std::byte* piece, uint64_t size, size_t number) {
  return MutableBytes(piece, size)
      .subspan(number * kBlockSize, std::min<uint64_t>(kBlockSize, size - number * kBlockSize));
}

Box region_of(const TensorSlice& piece) { return {piece.local_origin, piece.box.shape}; }

// Null unless its bytes follow each other in host memory, as they are to be stored.
std::byte* bytes_in_place(const TensorSlice& piece) {
  const HostView* view = piece.array->host_view();
  if (view == nullptr || view->dtype != piece.stored_dtype) return nullptr;
  const Shape dense = dense_strides(piece.box.shape);
  for (size_t axis = 0; axis < dense.size(); ++axis) {
    if (piece.box.shape[axis] != 1 && view->strides[axis] != dense[axis]) return nullptr;
  }
  return view->from(piece.local_origin).data;
}

}  // namespace

void Baseline::begin() {
  ++save_number_;
  base_id_ = std::exchange(saved_as_, "");
}

void Baseline::make_room(std::span<const TensorSlice* const> pieces, size_t threads) {
  workspaces_.resize(std::max(workspaces_.size(), threads));
  std::vector<const TensorSlice*> fresh;
  size_t bytes = 0;
  for (const TensorSlice* piece : pieces) {
    const auto known = copies_.find({piece->tensor, piece->box});
    if (known != copies_.end() && known->second.key == piece->key &&
        known->second.array->dtype() == piece->stored_dtype)
      continue;
    if (known != copies_.end()) copies_.erase(known);
    fresh.push_back(piece);
    bytes += aligned_size(piece->bytes());
  }
  if (fresh.empty()) return;
  base_id_.clear();
  const std::shared_ptr<std::byte> pages = allocate_pages(bytes);
  std::byte* free = pages.get();
  for (const TensorSlice* piece : fresh) {
    Copy& copy = copies_[{piece->tensor, piece->box}];
    copy.key = piece->key;
    copy.memory = {pages, std::exchange(free, free + aligned_size(piece->bytes()))};
    copy.array.emplace(copy.memory.get(), piece->stored_dtype, piece->box.shape);
    copy.blocks.resize(chunk_count(piece->bytes(), kBlockSize));
  }
}

std::byte* Baseline::take(const TensorSlice& piece, size_t worker) {
  Copy& copy = copy_of(piece);
  copy.taken_in = save_number_;
  if (base_id_.empty()) {
    for (Block& block : copy.blocks) block.hash.clear();
    copy_out(*piece.array, region_of(piece), *copy.array->host_view());
    return copy.memory.get();
  }
  const unsigned width = element_bits(piece.stored_dtype).width;
  Workspace& room = workspaces_[worker];
  auto* const mask = reinterpret_cast<uint64_t*>(room.mask.reserve(kBlockSize / 8));
  std::byte* const olds = room.olds.reserve(kBlockSize);
  std::byte* const in_place = bytes_in_place(piece);
  for (size_t number = 0; number < copy.blocks.size(); ++number) {
    const MutableBytes held = block_of(copy.memory.get(), piece.bytes(), number);
    std::byte* const fresh =
        in_place != nullptr ? in_place + number * kBlockSize : room.block.reserve(kBlockSize);
    if (in_place == nullptr)
      copy_bytes_out(*piece.array, region_of(piece), piece.stored_dtype, number * kBlockSize,
                     {fresh, held.size()});
    const size_t count = held.size() / width;
    const size_t most = most_changes_among(count);
    Block& block = copy.blocks[number];
    block.changed = delta_kernel().overwrite(width, held.data(), fresh, count, most, mask, olds);
    if (block.changed > 0) block.hash.clear();
    const bool is_patched = block.changed > 0 && block.changed <= most;
    block.mask.assign(mask, mask + (is_patched ? chunk_count(count, 64) : 0));
    block.olds.assign(olds, olds + (is_patched ? block.changed * width : 0));
  }
  return copy.memory.get();
}

void Baseline::encode(const std::vector<TensorSlice>& pieces, size_t threads) {
  std::vector<std::pair<const TensorSlice*, size_t>> jobs;
  for (const TensorSlice& piece : pieces) {
    for (size_t number = 0; Block& block : copy_of(piece).blocks) {
      block.patch.clear();
      if (block.hash.empty()) jobs.emplace_back(&piece, number);
      ++number;
    }
  }
  std::deque<PatchEncoder> encoders(threads);
  parallel_for(jobs.size(), threads, [&](size_t job, size_t worker) {
    const auto [piece, number] = jobs[job];
    Copy& copy = copy_of(*piece);
    Block& block = copy.blocks[number];
    const Bytes after = block_of(copy.memory.get(), piece->bytes(), number);
    ChunkHasher(after.size(), after.size(), block.hash).update(after);
    block.non_finite = {};
    count_non_finite(after, piece->stored_dtype, block.non_finite);
    if (block.mask.empty()) return;
    const unsigned width = element_bits(piece->stored_dtype).width;
    std::byte* const before = workspaces_[worker].block.reserve(kBlockSize);
    delta_kernel().put_back(width, before, after.data(), after.size() / width, block.mask.data(),
                            block.olds.data());
    block.patch = encoders[worker].encode(piece->stored_dtype, {before, after.size()}, after,
                                          block.mask.data());
    if (block.patch.size() >= after.size()) block.patch.clear();
  });
}

Delta Baseline::compare(std::vector<TensorSlice>& pieces, size_t threads) {
  std::vector<const TensorSlice*> rest;
  for (const TensorSlice& piece : pieces) {
    const auto known = copies_.find({piece.tensor, piece.box});
    if (known == copies_.end() || known->second.taken_in != save_number_) rest.push_back(&piece);
  }
  make_room(rest, threads);
  parallel_for(rest.size(), threads, [&](size_t i, size_t worker) { take(*rest[i], worker); });
  for (TensorSlice& piece : pieces) {
    piece.array = &copy_of(piece).array.value();
    std::ranges::fill(piece.local_origin, 0);
  }
  const auto is_gone = [&](const auto& entry) { return entry.second.taken_in != save_number_; };
  if (std::erase_if(copies_, is_gone) > 0 || base_id_.empty()) return {};

  encode(pieces, threads);
  Delta delta{{.base_id = base_id_}};
  for (const TensorSlice& piece : pieces) {
    const Copy& copy = copy_of(piece);
    EncodedPiece& encoded = delta.pieces.emplace_back(&piece);
    for (const Block& block : copy.blocks) {
      const Bytes all = block_of(copy.memory.get(), piece.bytes(), encoded.blocks.size());
      const bool is_raw = block.changed > 0 && block.patch.empty();
      encoded.blocks.push_back({block.hash, is_raw ? all : bytes_of(block.patch)});
      delta.summary.changed += block.changed;
      if (!piece.is_weight()) continue;
      NonFinite found = block.non_finite;
      if (found.count > 0) found.key = piece.key;
      found.add_to(delta.non_finite);
    }
    delta.summary.elements += piece.bytes() / element_bits(piece.stored_dtype).width;
    delta.summary.whole_bytes += piece.bytes();
    delta.summary.delta_bytes += encoded.bytes();
  }
  return delta;
}

}  // namespace torchcairn
