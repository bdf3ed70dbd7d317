// A zip file of PyTorch's, which has all its records in one folder of any name.
#pragma once

#include <map>

#include "interop/libtorch/zip.h"

namespace torchcairn::libtorch {

class Archive {
 public:
  enum class Kind : uint8_t { kOther, kScript, kExported };

  // The file and the records must outlive it.
  Archive(const ReadableFile& file, const std::vector<zip::Record>& records);

  Kind kind() const;

  // These take and give names without that folder.
  bool has(std::string_view name) const { return records_.contains(name); }
  // Throws CorruptionError if there is none.
  const zip::Record& at(std::string_view name) const;
  // What follows `prefix` in each name that starts with it.
  std::vector<std::string> names_after(std::string_view prefix) const;
  // All of a record that describes others, checked. Their total size is limited.
  std::string read(std::string_view name);

 private:
  const ReadableFile& file_;
  std::map<std::string_view, const zip::Record*> records_;
  uint64_t bytes_read_ = 0;
};

}  // namespace torchcairn::libtorch
