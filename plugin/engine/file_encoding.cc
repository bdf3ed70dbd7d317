#include "engine/file_encoding.h"

#include <algorithm>
#include <map>

#include "base/limits.h"
#include "engine/reordered_array.h"
#include "format/deltas.h"
#include "format/file_copy.h"
#include "format/little_endian.h"
#include "format/safetensors_header.h"
#include "format/torch_frame.h"

namespace torchcairn {
namespace {

constexpr std::string_view kOwnMetadata = R"({"format":"pt","written_by":"torchcairn"})";
constexpr std::string_view kTableName = "__chunk_hashes__";

using SliceEnd = std::function<void(const TensorSlice&)>;

void note_digest(const SliceDigest& digest, Report& written) {
  written.files[0].table += digest.hashes;
  if (digest.non_finite) digest.non_finite->add_to(written.non_finite);
}

void note_header(std::string_view header, DataFile& file) {
  file.header_size = header.size();
  file.header_hash = hash_of(header);
}

void encode_safetensors(FilePlan& plan, SliceStream& stream, const SliceEnd& on_end,
                        Report& written) {
  // safetensors forbids gaps, so the widest dtypes go first to keep every tensor aligned.
  std::ranges::stable_sort(plan.items, std::greater(),
                           [](const FilePlan::Item& item) { return element_size(item.dtype); });
  SafetensorsHeader builder(kOwnMetadata);
  std::vector<const TensorSlice*> slices;
  uint64_t chunks = 0;
  uint64_t data_size = 0;
  for (const auto& [name, dtype, shape, slice] : plan.items) {
    const uint64_t offset = builder.add(name, dtype, *shape);
    if (slice == nullptr) continue;
    slices.push_back(slice);
    written.pieces.push_back({slice->tensor, slice->box, 0, offset, chunks});
    chunks += chunk_count(slice->bytes(), kChunkSize);
    data_size += slice->bytes();
  }
  // Other programs would take the table for a weight, so an exposed file's goes into the manifest.
  const bool is_exposed = !plan.exposed_as.empty();
  if (!is_exposed) {
    builder.add(kTableName, DType::kUInt8, {static_cast<int64_t>(chunks), int64_t{kHashSize}});
  }
  // Where it costs little, the data starts on a page, which makes the kernel's copies faster.
  const std::string header = std::move(builder).finish(data_size < kMiB ? 16 : 4 * kKiB);
  for (Piece& piece : written.pieces) piece.offset += header.size();

  DataFile& file = written.files[0];
  file.table.reserve(chunks * kHashSize);
  stream.add(bytes_of(header));
  for (const SliceDigest& digest : digest_slices(slices, kChunkSize, stream, on_end))
    note_digest(digest, written);
  if (!is_exposed) stream.add(bytes_of(file.table));
  stream.flush();
  note_header(header, file);
  file.table_offset = header.size() + data_size;
}

void encode_deltas(FilePlan& plan, SliceStream& stream, const SliceEnd& on_end, Report& written) {
  DataFile& file = written.files[0];
  std::string index;
  std::vector<Bytes> data;
  uint64_t decoded = 0;
  uint64_t data_size = 0;
  for (const EncodedPiece& piece : plan.encoded) {
    written.pieces.push_back({piece.slice->tensor, piece.slice->box, 0, decoded, file.block_count});
    for (const auto& [hash, payload] : piece.blocks) {
      append_fixed(index += hash, static_cast<uint32_t>(payload.size()));
      if (!payload.empty()) data.push_back(payload);
    }
    file.block_count += piece.blocks.size();
    decoded += piece.slice->bytes();
    data_size += piece.bytes();
    if (on_end) on_end(*piece.slice);
  }
  data.push_back(bytes_of(index));
  SafetensorsHeader builder(kOwnMetadata);
  builder.add("__deltas__", DType::kUInt8, {static_cast<int64_t>(data_size)});
  builder.add(kTableName, DType::kUInt8,
              {static_cast<int64_t>(chunk_count(data_size, kChunkSize)), int64_t{kHashSize}});
  const std::string header = std::move(builder).finish(16);

  stream.add(bytes_of(header));
  ChunkHasher hasher(data_size, kChunkSize, file.table);
  for (const Bytes part : data) {
    hasher.update(part);
    stream.add(part);
  }
  stream.add(bytes_of(file.table));
  stream.flush();
  note_header(header, file);
  file.table_offset = header.size() + data_size;
}

SliceDigest digest_storage(TensorSlice slice, SliceStream& stream, const SliceEnd& on_end) {
  const MemoryOrder& order = slice.spec->order;
  std::optional<ReorderedArray> reordered;
  if (!order.empty() && !is_row_major(order)) {
    // NOLINTNEXTLINE(*-const-cast): it is only read.
    slice.array = &reordered.emplace(const_cast<Array&>(*slice.array), order);
    slice.box = in_order(slice.box, order);
    slice.local_origin = in_order(slice.local_origin, order);
  }
  const TensorSlice* const only = &slice;
  return digest_slices({&only, 1}, kChunkSize, stream, on_end, /*with_crc=*/true)[0];
}

void encode_torch_file(FilePlan& plan, SliceStream& stream, const SliceEnd& on_end,
                       Report& written) {
  DataFile& file = written.files[0];
  TorchFrame frame;
  auto [header, pending] = frame.begin(plan.pickle);
  std::vector<std::string> stretches;
  stretches.reserve(plan.items.size() + 1);  // The stream refers to them.
  const auto pass_pending = [&](std::string& bytes) {
    file.table_offset += bytes.size();
    stream.add(bytes_of(stretches.emplace_back(std::exchange(bytes, {}))));
  };
  stream.add(bytes_of(header));
  file.table_offset = header.size();
  for (const FilePlan::Item& item : plan.items) {
    const TensorSlice* slice = item.slice;
    pending += frame.begin_storage(slice == nullptr ? 0 : slice->bytes());
    SliceDigest digest;
    if (slice != nullptr) {
      pass_pending(pending);
      written.pieces.push_back(
          {slice->tensor, slice->box, 0, file.table_offset, file.table.size() / kHashSize});
      digest = digest_storage(*slice, stream, on_end);
      note_digest(digest, written);
      file.table_offset += slice->bytes();
      plan.summary.tensor_bytes += slice->bytes();
    }
    pending += frame.end_record(digest.crc);
  }
  plan.summary.tensor_count = plan.items.size();
  pass_pending(pending += frame.finish(plan.summary));
  stream.flush();
  note_header(header, file);
  file.frame_hash = frame_hash_of(stretches);
}

}  // namespace

uint64_t EncodedPiece::bytes() const {
  uint64_t size = 0;
  for (const Block& block : blocks) size += block.payload.size() + kIndexRowSize;
  return size;
}

FilePlan FilePlan::of(const ExposedFile& file, const std::vector<TensorSlice>& slices) {
  std::map<TensorId, const TensorSlice*> by_tensor;
  for (const TensorSlice& slice : slices) by_tensor[slice.tensor] = &slice;
  FilePlan plan{.exposed_as = file.exposed_as};
  for (const ExposedFile::Tensor& tensor : file.tensors)
    plan.items.push_back({tensor.name, tensor.dtype, &tensor.shape, by_tensor[tensor.id]});
  return plan;
}

Report encode_file(FilePlan plan, SliceStream& stream, const SliceEnd& on_end) {
  Report written;
  written.pieces.reserve(plan.items.size());
  DataFile& file = written.files.emplace_back();
  const auto encode = !plan.encoded.empty() ? encode_deltas
                      : plan.pickle.empty() ? encode_safetensors
                                            : encode_torch_file;
  encode(plan, stream, on_end, written);
  file.chunk_size = kChunkSize;
  file.table_hash = hash_of(file.table);
  file.exposed_as = std::move(plan.exposed_as);
  file.size = file.table_offset;
  if (file.exposed_as.empty()) file.size += std::exchange(file.table, {}).size();
  return written;
}

}  // namespace torchcairn
