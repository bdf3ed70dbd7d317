#include "format/file_copy.h"

#include <algorithm>
#include <ranges>

#include "base/parallel.h"
#include "format/hash.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// Reads a file in order, and passes each window on.
class Windows {
 public:
  Windows(const ReadableFile& file, size_t window, std::function<void(Bytes)> pass)
      : file_(file), buffer_(std::min<uint64_t>(window, file.size())), pass_(std::move(pass)) {}

  // Appends the hashes of the next `size` bytes, in chunks.
  void hash(uint64_t size, uint64_t chunk_size, std::string& hashes) {
    ChunkHasher hasher(size, chunk_size, hashes);
    while (size > 0 && (!rest_.empty() || refill())) {
      const Bytes part = rest_.first(std::min<uint64_t>(size, rest_.size()));
      hasher.update(part);
      rest_ = rest_.subspan(part.size());
      size -= part.size();
    }
  }

 private:
  bool refill() {
    throw_if_cancelled();
    const MutableBytes room(buffer_.data(),
                            std::min<uint64_t>(buffer_.size(), file_.size() - offset_));
    rest_ = room.first(room.empty() ? 0 : file_.read(offset_, {&room, 1}));
    offset_ += rest_.size();
    pass_(rest_);
    return !rest_.empty();
  }

  const ReadableFile& file_;
  std::vector<std::byte> buffer_;
  std::function<void(Bytes)> pass_;
  uint64_t offset_ = 0;
  Bytes rest_;
};

// Goes through all between the header and the table, in order. Returns the frame's hash.
std::string walk_extents(const FileCopy& copy,
                         const std::function<std::string(Extent)>& hash_stretch,
                         const std::function<void(Extent)>& pass_piece) {
  std::vector<Extent> extents = copy.extents;
  std::ranges::sort(extents, {}, &Extent::offset);
  extents.push_back({copy.file.table_offset, 0});
  std::string hashes;
  uint64_t end = copy.file.header_size;
  for (const Extent& extent : extents) {
    if (extent.offset > end) hashes += hash_stretch({end, extent.offset - end});
    if (extent.size > 0) pass_piece(extent);
    end = extent.offset + extent.size;
  }
  return hashes.empty() ? "" : hash_of(hashes);
}

void stream_checked(const FileCopy& copy, const ReadableFile& in, const Location& stored,
                    const std::function<void(Bytes)>& take) {
  const DataFile& file = copy.file;
  const std::unique_ptr<ReadableFile> ordered = in.in_order(0, in.size());
  Windows windows(ordered ? *ordered : in, copy.window, take);
  std::string header_hash;
  std::string table;
  std::string table_hash;
  windows.hash(file.header_size, file.header_size, header_hash);
  const auto hash_stretch = [&](Extent stretch) {
    std::string hash;
    windows.hash(stretch.size, stretch.size, hash);
    return hash;
  };
  const std::string frame_hash = walk_extents(copy, hash_stretch, [&](Extent piece) {
    windows.hash(piece.size, file.chunk_size, table);
    if (copy.progress) copy.progress(piece.size);
  });
  const uint64_t stored_table = file.size - file.table_offset;
  if (stored_table > 0) windows.hash(stored_table, stored_table, table_hash);
  if (in.size() != file.size || header_hash != file.header_hash || frame_hash != file.frame_hash ||
      hash_of(table) != file.table_hash || (stored_table > 0 && table_hash != file.table_hash))
    throw CorruptionError(stored.quoted() + " fails its checksum");
}

}  // namespace

std::vector<std::vector<Extent>> extents_of(const Manifest& manifest) {
  const std::vector<DataFile>& files = manifest.table.files;
  std::vector<std::vector<Extent>> extents(files.size());
  for (const Piece& piece : manifest.pieces | std::views::join) {
    const DType dtype = manifest.graph.tensors[piece.tensor].stored_dtype;
    extents[piece.file].push_back({piece.offset, volume(piece.box.shape) * element_size(dtype)});
  }
  for (size_t i = 0; i < files.size(); ++i) {
    if (files[i].is_delta())
      extents[i] = {{files[i].header_size, files[i].table_offset - files[i].header_size}};
  }
  return extents;
}

std::string frame_hash_of(std::span<const std::string> stretches) {
  std::string hashes;
  for (const std::string& stretch : stretches) hashes += hash_of(stretch);
  return hash_of(hashes);
}

void FileCopy::check_frame(const ReadableFile& in, const Location& stored) const {
  const auto hash_stretch = [&](Extent it) { return hash_of(read_range(in, it.offset, it.size)); };
  if (walk_extents(*this, hash_stretch, [](Extent) {}) != file.frame_hash)
    throw CorruptionError(stored.quoted() + " fails its checksum");
}

void FileCopy::check(const Location& stored) const {
  if (!stored.stat()) throw CorruptionError(stored.quoted() + " is missing");
  stream_checked(*this, *stored.open(), stored, [](Bytes) {});
}

void FileCopy::write(const ReadableFile& in, const Location& stored, const Location& target) const {
  check_file_size(target, file.size, "Convert the checkpoint instead");
  const auto out = target.fs().write(target.path(), WriteMode::kCreate);
  stream_checked(*this, in, stored, [&](Bytes part) { out->append({&part, 1}); });
  out->finish();
}

}  // namespace torchcairn
