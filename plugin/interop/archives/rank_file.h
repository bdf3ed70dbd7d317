// One rank's torch.save file, of a set that makes one checkpoint.
#pragma once

#include "interop/archives/values.h"
#include "interop/file_source.h"

namespace torchcairn::archives {

class RankFile {
 public:
  // Throws CorruptionError if it was written under another rank's name. Its records are added to
  // those of `contents`.
  RankFile(Contents& contents, FileSet& files, const Location& location);
  RankFile(const RankFile&) = delete;
  RankFile& operator=(const RankFile&) = delete;

  const Item& root() const { return pickle_->root(); }
  VertexId add(const Item& item, const Place& place) { return items_->add(item, place); }
  // Throws CorruptionError unless it is an ordinary tensor that lies within its record.
  View view_of(const Item& tensor) const;
  // Equal for equal values and tensors, as far as can be told without reading those.
  std::string likeness_of(const Item& item) const;

  // Gives the errors of `work` this file's name.
  auto reading(const auto& work) const { return naming_failure(location_.path(), work); }
  // `what` is such as "its step".
  [[noreturn]] void refuse_as_foreign(const RankFile& first, std::string_view what) const;

 private:
  Contents& contents_;
  Location location_;
  std::optional<Archive> archive_;
  std::optional<Pickle> pickle_;
  std::optional<TensorReader> tensors_;
  std::optional<ItemReader> items_;
};

// A dict's entry. Null if it is not there, or is None.
const Item* entry_of(const Item& mapping, std::string_view name);
// Throws CorruptionError instead.
const Item& needed_entry(const Item& mapping, std::string_view name);

}  // namespace torchcairn::archives
