// The records of one zip file, by name.
#pragma once

#include <map>

#include "interop/archives/zip.h"
#include "interop/file_set.h"

namespace torchcairn::archives {

class Archive {
 public:
  enum class Kind : uint8_t { kOther, kSaved, kScript, kExported, kNumpy };

  // The files must outlive it.
  Archive(FileSet& files, std::vector<zip::Record> records);
  // The one that lies in these bytes of a file, or in all of it.
  static Archive in(FileSet& files, uint32_t file, uint64_t offset = 0,
                    std::optional<uint64_t> size = std::nullopt);

  Kind kind() const;
  const std::vector<zip::Record>& records() const { return records_; }

  // PyTorch has all records in one folder of any name. These take and give names without that.
  bool has(std::string_view name) const { return places_.contains(name); }
  // Throws CorruptionError if there is none.
  const zip::Record& at(std::string_view name) const;
  // What follows `prefix` in each name that starts with it.
  std::vector<std::string> names_after(std::string_view prefix) const;
  // All of a record that describes others, checked. What they take beyond their room in the file
  // is limited.
  std::string read(std::string_view name);

  // As in zip.h.
  std::string start_of(const zip::Record& record, size_t size) const;
  void check(const zip::Record& record) const;

 private:
  bool is_numpy() const { return !records_.empty() && records_[0].name.ends_with(".npy"); }

  FileSet& files_;
  std::vector<zip::Record> records_;
  std::map<std::string, size_t, std::less<>> places_;
  uint64_t bytes_read_ = 0;
};

}  // namespace torchcairn::archives
