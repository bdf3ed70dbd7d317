#include "engine/writer.h"

#include <algorithm>

#include "base/limits.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/hash.h"
#include "format/save_audience.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

constexpr uint64_t kLargestPiece = 32 * kMiB;
constexpr uint64_t kLargestFile = 256 * kMiB;
constexpr uint64_t kSmallestSharedOut = 4 * kMiB;
// These two limits keep a header below the 100 MB that safetensors accepts.
constexpr size_t kMostPiecesInFile = 20'000;
constexpr size_t kLongestName = 512;

// A large tensor is stored in column tiles, so that a reader who shards it by columns need not
// fetch whole rows.
constexpr int64_t kColumnTiles = 4;
constexpr uint64_t kSmallestTiledTensor = 64'000'000;
constexpr uint64_t kSmallestTiledSlice = kMiB;
constexpr uint64_t kShortestTileRow = 64;

std::optional<size_t> tiling_axis(const TensorSlice& slice) {
  const Shape& shape = slice.spec->shape;
  if (slice.bytes() < kSmallestTiledSlice ||
      volume(shape) * element_size(slice.spec->dtype) < kSmallestTiledTensor) {
    return std::nullopt;
  }
  uint64_t inner_bytes = element_size(slice.stored_dtype);
  for (size_t axis = shape.size(); axis-- > 1; inner_bytes *= shape[axis]) {
    if (shape[axis] / kColumnTiles * inner_bytes >= kShortestTileRow) return axis;
  }
  return std::nullopt;
}

std::vector<Box> column_tiles(const TensorSlice& slice) {
  const std::optional<size_t> axis = tiling_axis(slice);
  if (!axis) return {slice.box};
  std::vector<Box> tiles;
  Box tile = whole(slice.spec->shape);
  tile.shape[*axis] = (tile.shape[*axis] + kColumnTiles - 1) / kColumnTiles;
  for (int64_t i = 0; i < kColumnTiles; ++i, tile.origin[*axis] += tile.shape[*axis]) {
    if (std::optional<Box> common = intersect(tile, slice.box)) tiles.push_back(std::move(*common));
  }
  return tiles;
}

std::string name_in_header(const TensorSlice& slice) {
  return formatted("{}{}", slice.key.substr(0, kLongestName),
                   slice.box.shape == slice.spec->shape ? "" : box_text(slice.box));
}

}  // namespace

std::vector<TensorSlice> cut_into_pieces(std::vector<TensorSlice> slices) {
  std::vector<TensorSlice> pieces;
  pieces.reserve(slices.size());
  for (TensorSlice& slice : slices) {
    if (slice.bytes() < kSmallestTiledSlice || slice.is_for_exposed_file) {
      pieces.push_back(std::move(slice));
      continue;
    }
    for (const Box& tile : column_tiles(slice)) {
      for_each_slab(tile, static_cast<int64_t>(kLargestPiece / element_size(slice.stored_dtype)),
                    [&](const Box& slab) { pieces.push_back(slice.narrowed(slab)); });
    }
  }
  return pieces;
}

DataWriter::DataWriter(Location directory, std::string save_id, int rank, IoOptions options,
                       std::string_view suffix)
    : directory_(directory_of_save(std::move(directory), save_id)),
      save_id_(std::move(save_id)),
      rank_(rank),
      options_(std::move(options)),
      suffix_(suffix),
      workload_(Workload::plan_writing(options_, directory_.fs().traits())) {}

// A multiple of the thread count, so that all threads finish together, unless that would make the
// files too small.
size_t DataWriter::file_count_for(uint64_t bytes) const {
  const uint64_t rounds = chunk_count(bytes, kLargestFile * workload_.threads);
  return std::max<uint64_t>(std::min(rounds * workload_.threads, bytes / kSmallestSharedOut), 1);
}

template <typename Stored>
std::vector<std::span<const Stored>> DataWriter::shares_of(std::span<const Stored> pieces) const {
  uint64_t total = 0;
  for (const Stored& piece : pieces) total += piece.bytes();
  const uint64_t share = chunk_count(total, file_count_for(total));
  std::vector<std::span<const Stored>> shares;
  uint64_t before = 0;
  std::optional<uint64_t> current;
  for (const Stored& piece : pieces) {
    const uint64_t file = (before + piece.bytes() / 2) / share;
    if (file != current || shares.back().size() == kMostPiecesInFile)
      shares.emplace_back(&piece, 0);
    shares.back() = {shares.back().data(), shares.back().size() + 1};
    current = file;
    before += piece.bytes();
  }
  return shares;
}

void DataWriter::share_out(const std::vector<TensorSlice>& pieces,
                           std::vector<FilePlan>& files) const {
  for (const auto share : shares_of(std::span(pieces))) {
    std::vector<FilePlan::Item>& items = files.emplace_back().items;
    for (const TensorSlice& piece : share)
      items.push_back({name_in_header(piece), piece.stored_dtype, &piece.box.shape, &piece});
  }
}

void DataWriter::share_out(std::span<const EncodedPiece> pieces,
                           std::vector<FilePlan>& files) const {
  for (const auto share : shares_of(pieces)) files.push_back({.encoded = share});
}

void DataWriter::write(std::vector<FilePlan> files) {
  const size_t first = report_.files.size();
  for (size_t i = 0; i < files.size(); ++i) report_.files.emplace_back().name = next_place().name();
  std::vector<Report> written(files.size());
  parallel_for(files.size(), workload_.threads, [&](size_t i, size_t) {
    written[i] = write_file(report_.files[first + i].name, std::move(files[i]));
  });
  for (size_t i = 0; i < written.size(); ++i) {
    report_.files[first + i] = std::move(written[i].files[0]);
    for (Piece& piece : written[i].pieces)
      report_.pieces.emplace_back(std::move(piece)).file = static_cast<uint32_t>(first + i);
    if (const auto& found = written[i].non_finite) note_non_finite(*found);
  }
}

Report DataWriter::write_file(const std::string& name, FilePlan plan) const {
  Location place = only_place_.value_or(directory_ / name);
  if (!plan.exposed_as.empty())
    place = limited_to(place, audience_of(directory_ / plan.exposed_as));
  const auto out = place.fs().write(place.path(), WriteMode::kCreate);
  SliceStream stream(workload_, [&](std::span<const Bytes> runs) { out->append(runs); });
  Report written = encode_file(std::move(plan), stream, [&](const TensorSlice& slice) {
    if (options_.progress) options_.progress(slice.bytes());
  });
  out->finish();
  written.files[0].name = name;
  return written;
}

Location DataWriter::next_place() {
  return directory_ / data_file_name(save_id_, rank_, names_used_++, suffix_);
}

void DataWriter::adopt(const Location& place, DataFile file, std::vector<Piece> pieces) {
  for (Piece& piece : pieces)
    report_.pieces.emplace_back(std::move(piece)).file = report_.files.size();
  report_.shared_bytes += file.size;
  report_.files.emplace_back(std::move(file)).name = place.name();
}

void DataWriter::discard() noexcept {
  try {
    for (const DataFile& file : report_.files)
      directory_.fs().remove((directory_ / file.name).path());
  } catch (const std::exception& error) {
    log_warning(error.what());
  }
}

}  // namespace torchcairn
