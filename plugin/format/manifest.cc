#include "format/manifest.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "base/text.h"
#include "format/codec.h"
#include "format/deltas.h"
#include "format/hash.h"
#include "format/little_endian.h"
#include "format/names.h"
#include "format/receipts.h"
#include "format/sections.h"
#include "graph/keys.h"
#include "graph/marks.h"
#include "layout/box.h"
#include "storage/lfs_pointer.h"
#include "storage/stale_caches.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr std::string_view kMagic = "\211CAIRN\r\n";
constexpr uint32_t kOldestReader = 1;
constexpr size_t kHeadSize = 32;
constexpr size_t kRowSize = 32;
constexpr size_t kPiecesPerSection = 16384;

// No save may commit what a reader would refuse.
void check_storable(SectionKind kind, const std::string& section) {
  try {
    check_section_limits(kind, section);
  } catch (const CorruptionError& error) {
    throw UnsupportedError(
        formatted("the state is too large to describe: {}. Keep bulk data in tensors or assets",
                  error.message()));
  }
}

constexpr auto kLaterValueTypes =
    std::to_array<std::string_view>({"enum", "code", "date", "time", "datetime", "timedelta",
                                     "timezone", "zone", "decimal", "uuid"});

bool has_later_type(const Value& value) {
  if (!value.type().empty() && std::ranges::count(kLaterValueTypes, value.type()) > 0) return true;
  return value.kind() == Value::Kind::kList && std::ranges::any_of(value.as_list(), has_later_type);
}

}  // namespace

std::string encode_manifest(const Manifest& manifest) {
  std::string rows;
  std::string body;
  const auto add = [&](SectionKind kind, size_t first_tensor, const std::string& section) {
    check_storable(kind, section);
    append_fixed<uint32_t>(rows, kind);
    append_fixed(rows, static_cast<uint32_t>(first_tensor));
    append_fixed<uint64_t>(rows, section.size());
    rows += hash_of(section);
    body += section;
  };
  add(kSummary, 0, encode(manifest.summary));
  add(kGraph, 0, encode(manifest.graph));
  add(kFiles, 0, encode(manifest.table));
  for (size_t first = 0, end = 0; first < manifest.pieces.size(); first = end) {
    for (size_t count = 0; end < manifest.pieces.size(); ++end) {
      count += manifest.pieces[end].size();
      if (count > kPiecesPerSection && end > first) break;
    }
    add(kPieces, first, encode(std::span(manifest.pieces).subspan(first, end - first)));
  }
  if (rows.size() / kRowSize > kMaxSections)
    throw UnsupportedError("the state's tensors are cut into too many pieces. Save it in parts");

  std::string out(kMagic);
  append_fixed(out, kFormatVersion);
  append_fixed(out, kOldestReader);
  append_fixed(out, features_of(manifest));
  append_fixed<uint64_t>(out, rows.size() / kRowSize);
  out += rows;
  out += hash_of(out);
  return out + body;
}

bool has_manifest_magic(const Location& file) {
  return read_range(*file.open(), 0, kMagic.size()) == kMagic;
}

ManifestReader::ManifestReader(const Location& directory)
    : ManifestReader(directory.is_on_object_store() ? current_manifest(directory)
                                                    : of_file(directory / kManifestName)) {}

ManifestReader ManifestReader::of_file(Location file) { return {std::move(file), std::in_place}; }

// An object store may replace the file between two requests, which looks like damage. So damage is
// reported only when two attempts see the same bytes.
ManifestReader::ManifestReader(Location file, std::in_place_t) : location_(std::move(file)) {
  for (std::optional<std::pair<uint64_t, std::string>> seen;;) {
    read_start();
    try {
      read_frame();
      summary_ = parse<Summary>(only_section(kSummary));
      return;
    } catch (const CorruptionError&) {
      if (seen == std::pair(file_->size(), start_)) throw;
      seen = {file_->size(), start_};
      sections_.clear();
      piece_sections_.clear();
    }
  }
}

// A stale NFS handle or a broken link looks like a missing file, and what has no manifest may be
// deleted. So it is missing only if a look at its name says so too.
void ManifestReader::read_start() {
  constexpr int kAttempts = 4;
  for (int attempt = 1;; ++attempt) {
    try {
      file_ = open_when_visible(location_);
      start_ = read_range(*file_, 0, 64 * kKiB);
      return;
    } catch (const NotFoundError& error) {
      if (location_.is_on_object_store() || !location_.stat()) throw;
      if (attempt == kAttempts) {
        throw StorageError(formatted(
            "{} is there, but cannot be read ({}). Check its file system, or where it links to",
            location_.quoted(), error.message()));
      }
    }
  }
}

void ManifestReader::read_frame() {
  if (!start_.starts_with(kMagic)) {
    refuse_lfs_pointer(location_, *file_);
    throw FormatError(
        formatted("{} is not a torchcairn manifest: it is damaged, or something else has taken its "
                  "place. Use another copy of the checkpoint",
                  location_.quoted()));
  }
  const auto count = read_fixed<uint64_t>(read(0, kHeadSize), 24);
  if (count > kMaxSections) fail(formatted("it has more than {} sections", kMaxSections));
  const size_t frame_size = kHeadSize + count * kRowSize;
  const std::string frame = read(0, frame_size);
  if (hash_of(frame) != read(frame_size, kHashSize)) fail("its header fails its checksum");

  const auto oldest_reader = read_fixed<uint32_t>(frame, 12);
  if (oldest_reader > kFormatVersion || (read_fixed<uint64_t>(frame, 16) & ~kKnownFeatures) != 0) {
    throw VersionError(formatted(
        "{} has format version {}{}, and this torchcairn reads version {}. Upgrade torchcairn",
        location_.quoted(), read_fixed<uint32_t>(frame, 8),
        oldest_reader > kFormatVersion ? "" : " with features that came later", kFormatVersion));
  }
  uint64_t offset = frame_size + kHashSize;
  for (size_t row = kHeadSize; row < frame_size; row += kRowSize) {
    const Section& section = sections_.emplace_back(
        Section{read_fixed<uint32_t>(frame, row), read_fixed<uint32_t>(frame, row + 4), offset,
                read_fixed<uint64_t>(frame, row + 8), frame.substr(row + 16, kHashSize)});
    if (section.size > kMaxSectionBytes)
      fail(formatted("a section has more than {} bytes", kMaxSectionBytes));
    if (section.kind == kPieces) piece_sections_.push_back(section);
    offset += section.size;
  }
  if (offset != file_->size())
    fail(formatted("it has {} bytes instead of {}", file_->size(), offset));
  if (!std::ranges::is_sorted(piece_sections_, {}, &Section::first_tensor)) {
    fail("its tensor index is out of order");
  }
}

std::string ManifestReader::read(uint64_t offset, uint64_t size) const {
  if (offset + size <= start_.size()) return start_.substr(offset, size);
  std::string bytes = read_range(*file_, offset, size);
  if (bytes.size() < size) fail("it is cut short");
  return bytes;
}

std::string ManifestReader::read(const Section& section) const {
  std::string bytes = read(section.offset, section.size);
  if (hash_of(bytes) != section.hash) fail("a section fails its checksum");
  return bytes;
}

const ManifestReader::Section& ManifestReader::only_section(uint32_t kind) const {
  if (std::ranges::count(sections_, kind, &Section::kind) != 1)
    fail("a section is missing or repeated");
  return *std::ranges::find(sections_, kind, &Section::kind);
}

template <typename T>
T ManifestReader::parse(const Section& section) const {
  const std::string bytes = read(section);
  T result;
  try {
    check_section_limits(static_cast<SectionKind>(section.kind), bytes);
    decode(bytes, result);
  } catch (const CorruptionError& error) {
    fail(error.message());
  }
  return result;
}

const Graph& ManifestReader::graph() {
  if (!graph_) graph_ = parse<Graph>(only_section(kGraph));
  return *graph_;
}

const FileTable& ManifestReader::table() {
  if (!table_) table_ = parse<FileTable>(only_section(kFiles));
  return *table_;
}

std::span<const Piece> ManifestReader::pieces(TensorId tensor) {
  const auto after = std::ranges::upper_bound(piece_sections_, tensor, {}, &Section::first_tensor);
  if (after == piece_sections_.begin()) return {};
  if (const Section* section = &*std::prev(after); section != loaded_section_) {
    loaded_section_ = nullptr;
    loaded_pieces_ = parse<std::vector<Piece>>(*section);
    if (!std::ranges::is_sorted(loaded_pieces_, {}, &Piece::tensor))
      fail("its pieces are out of order");
    for (const Piece& piece : loaded_pieces_)
      check_piece(piece, /*may_be_delta=*/summary_.needs_base());
    loaded_section_ = section;
  }
  return std::ranges::equal_range(loaded_pieces_, tensor, {}, &Piece::tensor);
}

void ManifestReader::check_piece(const Piece& piece, bool may_be_delta) {
  if (piece.tensor >= graph().tensors.size() || piece.file >= table().files.size()) {
    fail("a piece belongs to no tensor or file");
  }
  const TensorSpec& spec = graph().tensors[piece.tensor];
  if (!lies_within(piece.box, spec.shape)) fail("a piece lies outside its tensor");
  const DataFile& file = table().files[piece.file];
  const uint64_t size = volume(piece.box.shape) * element_size(spec.stored_dtype);
  if (file.is_delta() && !may_be_delta) fail("a piece is a difference from no base");
  const auto [begin, end] = file.is_delta() ? std::pair(uint64_t{0}, file.block_count * kBlockSize)
                                            : std::pair(file.header_size, file.table_offset);
  const uint64_t hashes = file.is_delta() ? file.block_count : file.table_size() / kHashSize;
  if (piece.offset < begin || piece.offset > end || size > end - piece.offset ||
      piece.first_chunk > hashes ||
      chunk_count(size, file.is_delta() ? kBlockSize : file.chunk_size) >
          hashes - piece.first_chunk) {
    fail("a piece lies outside its file");
  }
}

Manifest ManifestReader::read_all() {
  Manifest all{summary_, graph(), table(), {}};
  for (const Piece& piece : all.table.carried) check_piece(piece, /*may_be_delta=*/true);
  for (TensorId tensor = 0; tensor < all.graph.tensors.size(); ++tensor) {
    const std::span<const Piece> own = pieces(tensor);
    all.pieces.emplace_back(own.begin(), own.end());
  }
  return all;
}

void ManifestReader::verify_sections() const {
  for (const Section& section : sections_) read(section);
}

void ManifestReader::close() {
  graph();
  table();
  file_.reset();
}

void ManifestReader::fail(std::string_view complaint) const {
  throw CorruptionError(formatted("{} is damaged: {}. Use another copy or an earlier checkpoint",
                                  location_.quoted(), complaint));
}

uint64_t features_of(const Manifest& manifest) {
  const Graph& graph = manifest.graph;
  uint64_t features = has_later_type(manifest.summary.metadata) ? kLaterValuesFeature : 0;
  if (manifest.summary.needs_base()) features |= kDeltaFeature;
  for (const Vertex& vertex : graph.vertices) {
    if (vertex.kind == VertexKind::kComposite) features |= kCompositeFeature;
    if (vertex.kind == VertexKind::kObject) features |= kObjectFeature;
    if (has_later_type(vertex.value)) features |= kLaterValuesFeature;
    if (vertex.kind == VertexKind::kPerRank && !is_tagged_per_rank(vertex))
      features |= kRankDifferenceFeature;
    if (vertex.type_name == kRefusedType) features |= kRefusalFeature;
  }
  for (const DataFile& file : manifest.table.files) {
    if (!file.exposed_as.empty()) features |= kExposedFileFeature;
  }
  for (const Piece& piece : manifest.pieces | std::views::join) {
    const std::vector<DataFile>& files = manifest.table.files;
    if (piece.file < files.size() && piece.tensor < graph.tensors.size() &&
        is_in_memory_order(files[piece.file], graph.tensors[piece.tensor]))
      features |= kMemoryOrderFeature;
  }
  return features;
}

}  // namespace torchcairn
