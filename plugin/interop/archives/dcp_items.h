// What DCP's metadata points to. Each box of a tensor and each plain value is a small torch.save
// file of its own inside a .distcp file, or else an entry of the one safetensors file in that.
#pragma once

#include "interop/archives/archive.h"
#include "interop/archives/view.h"
#include "interop/file_source.h"

namespace torchcairn::archives {

struct DcpItem {
  std::string key;
  uint32_t file = 0;
  uint64_t offset = 0;
  uint64_t size = 0;
  bool is_compressed = false;  // With zstd.
};

// Thread-safe. The files must outlive it.
class DcpItems {
 public:
  explicit DcpItems(FileSet& files) : files_(files) {}

  // Puts the name of the item's file in front of an error from `work`.
  auto naming_file(const DcpItem& item, const auto& work) const {
    return naming_failure(files_.path(item.file), work);
  }

  Archive archive_of(const DcpItem& item) const;
  // Throws CorruptionError unless the item is such a tensor.
  View view_of(const DcpItem& item, DType dtype, const Shape& shape);

 private:
  using Records = std::map<std::string, zip::Record, std::less<>>;

  // Nothing if it is in no safetensors file.
  std::optional<zip::Record> safetensors_entry(const DcpItem& item);

  FileSet& files_;
  std::mutex mutex_;
  std::map<RecordId, Records> headers_;
};

}  // namespace torchcairn::archives
