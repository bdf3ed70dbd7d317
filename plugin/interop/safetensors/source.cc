#include <algorithm>
#include <set>

#include "base/language.h"
#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "interop/file_source.h"
#include "interop/safetensors/header.h"
#include "interop/safetensors/safetensors.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using safetensors::Names;

class SafetensorsSource final : public FileSource {
 public:
  SafetensorsSource(const std::vector<Location>& files, const std::optional<Location>& index,
                    std::optional<int64_t> ranks)
      : FileSource(index ? *index : files.at(0)) {
    graph_.add({.kind = VertexKind::kDict, .type_name = std::string(kFlatType)});
    if (index) {
      for (const auto& [name, shard] : safetensors::read_index(*index))
        homes_[name] = (index->directory() / shard).path();
    }
    for (const Location& file : files) add_shard(file);
    if (!sliced_.empty() && !index) count_ranks(files, ranks);
    for (auto& [name, sliced] : sliced_) join_slices(name, std::move(sliced));
    for (const auto& [name, shard] : homes_) {
      if (vertices_.contains(name)) continue;
      throw CorruptionError(
          formatted("{} puts {} in {}, which lacks it", quote(path()), quote(name), quote(shard)));
    }
    for (const auto& [name, twin] : ties_) {
      if (vertices_.contains(twin) && !vertices_.contains(name))
        graph_.link(kRoot, name, vertices_[twin]);
    }
    if (!metadata_.empty()) summary_.metadata = Value::dict({metadata_.begin(), metadata_.end()});
    finish_opening("safetensors");
  }

  void check_shapes_known() const override {
    if (!uncounted_ranks_) return;
    throw InvalidArgumentError(formatted(
        "{} has the slices of {} ranks, and does not record how many there were. Without the last "
        "one's, tensors would come out too small. Pass their number as {}, or restore "
        "into the model",
        Location::resolve(path()).directory().quoted(), *uncounted_ranks_,
        spelt("ranks (--ranks)", ".ranks")));
  }

 private:
  struct Sliced {
    DType dtype = DType::kUInt8;
    std::vector<Piece> pieces{};
  };

  // A file is named "shard-<rank>-model-...".
  void count_ranks(const std::vector<Location>& files, std::optional<int64_t> expected) {
    std::set<std::string> ranks;
    for (const Location& file : files)
      ranks.insert(file.name().substr(0, file.name().find("-model-")));
    if (!expected) uncounted_ranks_ = ranks.size();
    if (!expected || *expected == std::ssize(ranks)) return;
    throw CorruptionError(formatted("{} has the slices of {} ranks, and not of {}",
                                    files[0].directory().quoted(), ranks.size(), *expected));
  }

  void add_shard(const Location& location) {
    const uint32_t file = files_.add(location);
    naming_damage(location, [&] {
      const std::string text = read_header(file);
      const uint64_t start = sizeof(uint64_t) + text.size();
      safetensors::Header header = safetensors::decode_header(text, files_.size_of(file) - start);
      for (safetensors::Entry& tensor : header.entries) {
        const auto home = homes_.find(tensor.name);
        if (home == homes_.end() || home->second == location.path())
          add_entry(std::move(tensor), file, start);
      }
      header.metadata.erase("format");  // Only names the library that is to read the file.
      metadata_.merge(header.metadata);
      ties_.merge(header.ties);
    });
  }

  std::string read_header(uint32_t file) {
    const std::shared_ptr<const OpenFile> opened = files_.open(file);
    const std::string field = read_range(*opened->file, 0, sizeof(uint64_t));
    const uint64_t size = field.size() < sizeof size ? 1 : read_fixed<uint64_t>(field, 0);
    if (size > kMaxHeaderBytes) throw CorruptionError("it has no safetensors header");
    std::string text = read_range(*opened->file, sizeof size, size);
    if (text.size() < size) throw CorruptionError("it is cut short in its header");
    return text;
  }

  void add_entry(safetensors::Entry tensor, uint32_t file, uint64_t start) {
    const std::optional<DType> dtype = safetensors::dtype_of(tensor.type);
    Shape& shape = tensor.shape;
    const bool is_packed = dtype == DType::kFloat4E2M1FNx2;
    if (!dtype || (is_packed && (shape.empty() || shape.back() % 2 != 0))) {
      if (!vertices_.contains(tensor.name))
        link(tensor.name,
             graph_.add(stand_in("PyTorch has no dtype for its " + quote(tensor.type))));
      return;
    }
    if (is_packed) shape.back() /= 2;
    if (!is_storable(shape, element_size(*dtype)) ||
        volume(shape) * element_size(*dtype) != tensor.end - tensor.begin) {
      throw CorruptionError(formatted("the shape of {} does not fit its {} bytes",
                                      quote(tensor.name), tensor.end - tensor.begin));
    }
    Piece piece{.box = whole(shape), .file = file, .offset = start + tensor.begin};
    if (!tensor.origin) {
      add_whole(tensor.name, *dtype, std::move(shape), {piece});
      return;
    }
    piece.box.origin = std::move(*tensor.origin);
    Sliced& sliced = sliced_.emplace(tensor.name, Sliced{*dtype}).first->second;
    if (sliced.dtype != *dtype ||
        (!sliced.pieces.empty() && sliced.pieces[0].box.shape.size() != shape.size()))
      throw CorruptionError(quote(tensor.name) + " is of another kind in another rank's file");
    if (std::ranges::find(sliced.pieces, piece.box, &Piece::box) == sliced.pieces.end())
      sliced.pieces.push_back(std::move(piece));
  }

  // The files do not give the whole shape, so it is as far as the slices reach.
  void join_slices(const std::string& name, Sliced sliced) {
    const std::string what =
        formatted("{} in {} (each rank has a file)", quote(name), quote(path()));
    Shape shape(sliced.pieces[0].box.shape.size());
    std::vector<const Box*> boxes;
    for (const Piece& piece : sliced.pieces) {
      const Box& box = *boxes.emplace_back(&piece.box);
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        const int64_t room = INT64_MAX - box.origin[axis];
        shape[axis] = std::max(shape[axis], box.origin[axis] + std::min(box.shape[axis], room));
      }
    }
    if (!is_storable(shape, element_size(sliced.dtype)))
      throw CorruptionError(what + " is too large");
    check_tiling(shape, boxes, what);
    add_whole(name, sliced.dtype, std::move(shape), std::move(sliced.pieces));
  }

  void add_whole(const std::string& name, DType dtype, Shape shape, std::vector<Piece> pieces) {
    link(name, graph_.add_tensor_vertex(add_tensor(dtype, std::move(shape), std::move(pieces))));
  }

  void link(const std::string& name, VertexId vertex) {
    if (!vertices_.emplace(name, vertex).second)
      throw CorruptionError(quote(name) + " is in another shard too");
    graph_.link(kRoot, name, vertex);
  }

  Names homes_;  // The index: the path of each tensor's shard.
  std::map<std::string, Sliced> sliced_;
  std::optional<size_t> uncounted_ranks_;
  Names ties_;
  Names metadata_;
  std::map<std::string, VertexId> vertices_;
};

}  // namespace

std::shared_ptr<Source> open_safetensors(const std::vector<Location>& files,
                                         const std::optional<Location>& index,
                                         std::optional<int64_t> ranks) {
  return std::make_shared<SafetensorsSource>(files, index, ranks);
}

}  // namespace torchcairn
