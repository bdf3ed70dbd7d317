#include "engine/decoded_files.h"

#include <algorithm>
#include <cstring>

#include "base/limits.h"
#include "base/text.h"
#include "format/deltas.h"
#include "format/little_endian.h"
#include "format/patch.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr uint64_t kLongestPiece = 32 * kMiB;
constexpr uint64_t kPageSize = 256 * kKiB;
constexpr uint64_t kMostPayloadAtOnce = 4 * kMiB;
constexpr size_t kRecentlyRead = 16;

}  // namespace

// One delta file. It reads whole blocks only.
class DecodedFiles::File final : public ReadableFile {
 public:
  File(DecodedFiles& owner, uint32_t number, std::string& hashes)
      : owner_(owner), number_(number), file_(owner.files_[number]), starts_{file_.header_size} {
    const std::string index = read_index();
    for (size_t row = 0; row < index.size(); row += kIndexRowSize) {
      hashes.append(index, row, kHashSize);
      starts_.push_back(starts_.back() + read_fixed<uint32_t>(index, row + kHashSize));
    }
    if (starts_.back() != file_.table_offset - index.size()) fail("its index does not add up");
  }

  uint64_t size() const override { return file_.block_count * kBlockSize; }

  uint64_t read(uint64_t offset, std::span<const MutableBytes> parts) const override {
    uint64_t size = 0;
    for (const MutableBytes part : parts) size += part.size();
    std::vector<Block> blocks = blocks_between(offset, offset + size);
    Scratch scratch;
    const auto strays = place(blocks, parts, scratch, size);
    const Block last = blocks.back();
    if (take_edge(blocks[0])) blocks.erase(blocks.begin());
    decode(blocks);
    keep_edge(last);
    for (const auto& [from, to] : strays) std::memcpy(to.data(), from, to.size());
    return size;
  }

 private:
  struct Block : PieceBytes {
    uint64_t number;  // In the file.
  };

  [[noreturn]] void fail(std::string_view complaint) const {
    throw CorruptionError(formatted("{} is damaged: {}", quote(owner_.path(number_)), complaint));
  }

  uint64_t payload_size(const Block& block) const {
    return starts_[block.number + 1] - starts_[block.number];
  }

  std::string read_exactly(uint64_t begin, uint64_t end) const {
    std::string bytes =
        read_range(*owner_.held_.get(owner_.directory_, file_)->file, begin, end - begin);
    if (bytes.size() < end - begin) fail("it is cut short");
    return bytes;
  }

  // The index is checked with the chunks that it lies in, whose payloads are then kept.
  std::string read_index() {
    const uint64_t begin = file_.table_offset - file_.block_count * kIndexRowSize;
    tail_begin_ = begin - (begin - file_.header_size) % file_.chunk_size;
    const std::string chunks = read_exactly(tail_begin_, file_.table_offset);
    std::string hashes;
    ChunkHasher(chunks.size(), file_.chunk_size, hashes).update(bytes_of(chunks));
    if (!owner_.held_.get(owner_.directory_, file_)->hashes.ends_with(hashes))
      fail("its index fails its checksum");
    tail_ = chunks.substr(0, begin - tail_begin_);
    return chunks.substr(tail_.size());
  }

  // Unlike the index, they are checked by what they give.
  std::string read_payloads(uint64_t begin, uint64_t end) const {
    if (begin == end) return "";
    if (end > tail_begin_) {
      const uint64_t middle = std::max(begin, tail_begin_);
      return read_payloads(begin, middle).append(tail_, middle - tail_begin_, end - middle);
    }
    if (!owner_.directory_.is_on_object_store() || end - begin > kPageSize)
      return read_exactly(begin, end);
    std::string bytes;
    for (uint64_t start = begin / kPageSize * kPageSize; start < end; start += kPageSize) {
      const std::shared_ptr<Recent::Entry> page = owner_.pages_.at({number_, start});
      const std::scoped_lock lock(page->mutex);
      if (page->bytes.empty())
        page->bytes = read_exactly(start, std::min(start + kPageSize, tail_begin_));
      bytes.append(page->bytes, std::max(begin, start) - start, end - std::max(begin, start));
    }
    return bytes;
  }

  bool take_edge(const Block& first) const {
    if (owner_.is_base_) return false;
    const std::shared_ptr<Recent::Entry> edge = owner_.edges_.at({number_, first.number});
    const std::scoped_lock lock(edge->mutex);
    if (edge->bytes.size() != first.out.size()) return false;
    std::memcpy(first.out.data(), edge->bytes.data(), first.out.size());
    return true;
  }

  void keep_edge(const Block& last) const {
    if (owner_.is_base_ || last.offset + last.out.size() == owner_.size_of(*last.piece)) return;
    const std::shared_ptr<Recent::Entry> edge = owner_.edges_.at({number_, last.number});
    const std::scoped_lock lock(edge->mutex);
    edge->bytes.assign(reinterpret_cast<const char*>(last.out.data()), last.out.size());
  }

  std::vector<Block> blocks_between(uint64_t begin, uint64_t end) const {
    const std::vector<const Piece*>& pieces = owner_.pieces_[number_];
    std::vector<Block> blocks;
    while (begin < end) {
      const auto after = std::ranges::upper_bound(pieces, begin, {}, &Piece::offset);
      const Piece* piece = after == pieces.begin() ? nullptr : *std::prev(after);
      const uint64_t offset = piece == nullptr ? 0 : begin - piece->offset;
      const uint64_t left =
          piece == nullptr ? 0 : std::max(owner_.size_of(*piece), offset) - offset;
      const uint64_t size = std::min<uint64_t>(left, kBlockSize);
      if (size == 0 || size > end - begin || offset % kBlockSize != 0) fail("its pieces overlap");
      blocks.push_back({{piece, offset, {static_cast<std::byte*>(nullptr), size}},
                        piece->first_chunk + offset / kBlockSize});
      begin += size;
    }
    return blocks;
  }

  // A block is decoded where it is wanted, unless that is in several parts. Returns what has to be
  // copied to those afterwards.
  static std::vector<std::pair<const std::byte*, MutableBytes>> place(
      std::vector<Block>& blocks, std::span<const MutableBytes> parts, Scratch& scratch,
      uint64_t size) {
    std::vector<std::pair<const std::byte*, MutableBytes>> strays;
    MutableBytes part;
    auto take = [&, next = parts.begin()](size_t most) mutable {
      while (part.empty()) part = *next++;
      const MutableBytes taken = part.first(std::min(most, part.size()));
      part = part.subspan(taken.size());
      return taken;
    };
    uint64_t staged = 0;
    for (Block& block : blocks) {
      const size_t wanted = block.out.size();
      block.out = take(wanted);
      if (block.out.size() == wanted) continue;
      std::byte* const room = scratch.reserve(size + 64 * blocks.size()) + staged;
      strays.emplace_back(room, block.out);
      for (size_t done = block.out.size(); done < wanted;)
        done += strays.emplace_back(room + done, take(wanted - done)).second.size();
      block.out = {room, wanted};
      staged += aligned_size(wanted);
    }
    return strays;
  }

  void read_base(std::span<const Block> blocks) const {
    std::vector<PieceBytes> wanted;
    for (const Block& block : blocks) {
      if (payload_size(block) > block.out.size()) fail("a payload is larger than its block");
      if (payload_size(block) == block.out.size()) continue;
      PieceBytes* last = wanted.empty() ? nullptr : &wanted.back();
      if (last != nullptr && last->piece == block.piece &&
          last->offset + last->out.size() == block.offset &&
          std::to_address(last->out.end()) == block.out.data()) {
        last->out = {last->out.data(), last->out.size() + block.out.size()};
      } else {
        wanted.push_back(block);
      }
    }
    if (!wanted.empty()) owner_.read_base_(wanted);
  }

  void decode(std::span<const Block> blocks) const {
    read_base(blocks);
    PatchDecoder decoder;
    while (!blocks.empty()) {
      const uint64_t begin = starts_[blocks[0].number];
      size_t count = 1;
      while (count < blocks.size() && blocks[count].number == blocks[0].number + count &&
             starts_[blocks[count].number + 1] - begin <= kMostPayloadAtOnce)
        ++count;
      const std::string payloads = read_payloads(begin, starts_[blocks[0].number + count]);
      for (const Block& block : blocks.first(count)) {
        const auto payload =
            std::string_view(payloads).substr(starts_[block.number] - begin, payload_size(block));
        if (payload.size() == block.out.size()) {
          std::memcpy(block.out.data(), payload.data(), payload.size());
        } else if (!payload.empty() &&
                   !decoder.apply(owner_.graph_.tensors[block.piece->tensor].stored_dtype, payload,
                                  block.out)) {
          fail("a patch does not fit its base");
        }
      }
      blocks = blocks.subspan(count);
    }
  }

  DecodedFiles& owner_;
  uint32_t number_;
  const DataFile& file_;
  std::vector<uint64_t> starts_;  // Of each block's payload, and last of the index.
  uint64_t tail_begin_ = 0;
  std::string tail_;
};

std::shared_ptr<DecodedFiles::Recent::Entry> DecodedFiles::Recent::at(Key key) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(entries_, key, [](const auto& it) { return it.first; });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    if (entries_.size() == kRecentlyRead) entries_.pop_back();
    entries_.emplace_front(key, std::make_shared<Entry>());
  }
  return entries_.front().second;
}

DecodedFiles::DecodedFiles(const Location& directory, const std::vector<DataFile>& files,
                           const std::vector<std::vector<Piece>>& pieces, const Graph& graph,
                           HeldFiles& held, ReadBase read_base, bool is_base)
    : directory_(directory),
      files_(files),
      graph_(graph),
      held_(held),
      read_base_(std::move(read_base)),
      is_base_(is_base),
      pieces_(files.size()) {
  for (const Piece& piece : pieces | std::views::join) {
    if (files[piece.file].is_delta()) pieces_[piece.file].push_back(&piece);
  }
  for (std::vector<const Piece*>& own : pieces_) std::ranges::sort(own, {}, &Piece::offset);
}

// What lies between two pieces would have to be decoded too.
FileSystemTraits DecodedFiles::traits() const {
  FileSystemTraits traits = directory_.fs().traits();
  traits.read_size = kLongestPiece;
  traits.read_gap = 0;
  return traits;
}

uint32_t DecodedFiles::chunk_size(uint32_t file) const {
  return files_[file].is_delta() ? kBlockSize : files_[file].chunk_size;
}

uint64_t DecodedFiles::size_of(const Piece& piece) const {
  return volume(piece.box.shape) * element_size(graph_.tensors[piece.tensor].stored_dtype);
}

std::shared_ptr<const OpenFile> DecodedFiles::open(uint32_t file) {
  if (!files_[file].is_delta()) return held_.get(directory_, files_[file]);
  std::unique_lock lock(mutex_);
  if (const auto known = opened_.find(file); known != opened_.end()) return known->second;
  lock.unlock();
  const auto decoded = std::make_shared<OpenFile>();
  decoded->file = std::make_unique<File>(*this, file, decoded->hashes);
  lock.lock();
  return opened_.emplace(file, decoded).first->second;
}

void DecodedFiles::read(std::span<const PieceBytes> wanted, const KeyIndex& keys) {
  PieceReader reader(*this, {.memory_budget = 2 * kLongestPiece, .threads = 1});
  std::deque<HostArray> arrays;
  for (const auto& [piece, offset, out] : wanted) {
    reader.add_bytes(*piece, keys.key_of(piece->tensor), graph_.tensors[piece->tensor].stored_dtype,
                     offset,
                     arrays.emplace_back(out.data(), DType::kUInt8, Shape{std::ssize(out)}));
  }
  reader.check_files();
  reader.run();
}

}  // namespace torchcairn
