// Commits a checkpoint again, whole or in part, at its own place or another. The result has a new
// save id, and stands for the same save: see Summary::identity().
#pragma once

#include "restore/native_source.h"

namespace torchcairn {

// Data files that are at a destination already, by their contents.
class SharedFiles {
 public:
  void add(const Location& directory, const std::vector<DataFile>& files);
  // Null if there is none.
  const Location* find(const DataFile& file) const;

 private:
  std::map<std::string, Location> by_contents_;
};

struct Rewrite {
  Location destination;
  // The id of the save there that it may replace. For any other it throws ConflictError.
  std::string replaces{};
  std::vector<std::string> exclude{};  // Keys to leave out for good.
  // Files that it may link to, once they have passed their check. It adds its own.
  SharedFiles* shared = nullptr;
  IoOptions io{};
  bool has_bases = false;  // Beside the destination. Otherwise a delta is made whole.
};

// Checks each byte that it writes or links. Returns the new summary.
Summary rewrite(NativeSource& source, const Rewrite& request);

// The bytes of the tensors that would go with these keys.
uint64_t bytes_under(NativeSource& source, const std::vector<std::string>& keys);

}  // namespace torchcairn
