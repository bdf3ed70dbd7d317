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

}  // namespace torchcairn
