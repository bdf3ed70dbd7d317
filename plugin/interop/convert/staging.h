#pragma once

#include "storage/location.h"

namespace torchcairn {

// Reserves names in a directory of an object store for as long as it lives. Each claimant puts a
// file that lists its names, and then looks for the others', so no two can both find none.
class Claim {
 public:
  // Throws ConflictError if another has one of the names.
  Claim(const Location& directory, const std::vector<std::string>& names);

 private:
  struct Withdraw {
    void operator()(const Location* file) const;
  };

  std::unique_ptr<const Location, Withdraw> file_;
};

// New files that take their names only when all are whole, and never a name that is in use. They
// are written under hidden names, except on an object store, which shows no unfinished file.
// Destroying this before publish() removes them.
class Staging {
 public:
  // The last of `names` is the one that readers look for: write it last. Throws AlreadyExistsError,
  // or ConflictError.
  Staging(Location directory, const std::vector<std::string>& names);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  // Where to write the nth file.
  const Location& file(size_t index) const { return staged_[index]; }
  // A hidden name for a file that is needed only meanwhile.
  Location scratch_file();

  // Names the files in order, durably.
  void publish();

 private:
  void make_parents(const Location& file);
  Location hidden_name() const;

  Location directory_;
  std::optional<Claim> claim_;  // On an object store.
  std::vector<Location> final_;
  std::vector<Location> staged_;
  std::vector<Location> litter_;       // Files to remove in the end.
  std::vector<Location> directories_;  // Made here, outermost first.
};

// Throws AlreadyExistsError if there is anything at `location`.
void check_vacant(const Location& location);
[[noreturn]] void refuse_to_replace(const Location& location);

}  // namespace torchcairn
