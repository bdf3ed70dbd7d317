#include "interop/archives/dcp_items.h"

#include <zstd.h>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "interop/archives/tensors.h"
#include "interop/safetensors/header.h"
#include "layout/box.h"

namespace torchcairn::archives {
namespace {

void decompress(const ReadableFile& file, const DcpItem& item, WritableFile& out) {
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(),
                                                                   ZSTD_freeDCtx);
  std::vector<std::byte> buffer(ZSTD_DStreamOutSize());
  zip::stream_record(
      file, zip::Record::bare(item.key, item.file, item.offset, item.size), kMiB,
      [&](Bytes packed) {
        ZSTD_inBuffer input{packed.data(), packed.size(), 0};
        for (bool is_full = true; is_full || input.pos < input.size;) {
          throw_if_cancelled();
          ZSTD_outBuffer output{buffer.data(), buffer.size(), 0};
          if (ZSTD_isError(ZSTD_decompressStream(context.get(), &output, &input)) != 0)
            throw CorruptionError(key_text(item.key) + " cannot be decompressed");
          out.append(std::array{Bytes(buffer).first(output.pos)});
          is_full = output.pos == output.size;
        }
      });
}

}  // namespace

Archive DcpItems::archive_of(const DcpItem& item) const {
  if (!item.is_compressed) return Archive::in(files_, item.file, item.offset, item.size);
  return Archive::in(files_, files_.add_scratch(item.file, [&](WritableFile& out) {
    decompress(*files_.open(item.file)->file, item, out);
  }));
}

View DcpItems::view_of(const DcpItem& item, DType dtype, const Shape& shape) {
  std::optional<View> view;
  if (std::optional<zip::Record> entry = safetensors_entry(item)) {
    if (entry->size == volume(shape) * element_size(dtype))
      view = {.record = std::move(entry),
              .dtype = dtype,
              .shape = shape,
              .strides = dense_strides(shape)};
  } else {
    Archive archive = archive_of(item);
    const Pickle pickle(archive.read("data.pkl"));
    Contents unused(0);
    view = TensorReader(unused, archive, pickle).view_of(pickle.root());
  }
  if (!view || view->dtype != dtype || view->shape != shape || !view->is_valid())
    throw CorruptionError(
        formatted("a part of {} is not as the metadata says", key_text(item.key)));
  return *view;
}

// All tensors of a file have the offset of its header.
std::optional<zip::Record> DcpItems::safetensors_entry(const DcpItem& item) {
  const std::shared_ptr<const OpenFile> opened = files_.open(item.file);
  const std::string start = read_range(*opened->file, item.offset, sizeof(uint64_t) + 1);
  if (start.size() <= sizeof(uint64_t) || start.back() != '{') return std::nullopt;
  const auto size = read_fixed<uint64_t>(start, 0);
  const uint64_t data = item.offset + sizeof size + size;
  if (size > kMaxHeaderBytes || data > opened->file->size()) return std::nullopt;

  const std::scoped_lock lock(mutex_);
  Records& records = headers_[{item.file, item.offset}];
  if (records.empty()) {
    const std::string text = read_range(*opened->file, item.offset + sizeof size, size);
    for (const safetensors::Entry& entry :
         safetensors::decode_header(text, opened->file->size() - data).entries) {
      records[entry.name] =
          zip::Record::bare(entry.name, item.file, data + entry.begin, entry.end - entry.begin);
    }
  }
  const auto found = records.find(item.key);
  if (found == records.end()) throw CorruptionError("it lacks " + key_text(item.key));
  return found->second;
}

}  // namespace torchcairn::archives
