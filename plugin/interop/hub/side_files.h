#pragma once

#include "checkpoint/source.h"
#include "interop/find.h"

namespace torchcairn::hub {

struct SideFiles {
  std::vector<AssetFile> assets;  // Sorted, and without hashes.
  Omissions left_out;
};

// Accounts for everything in the directory, at any depth, that is not a file of one of the parts.
SideFiles side_files_of(const Found& found);

}  // namespace torchcairn::hub
