#pragma once

#include "interop/find.h"
#include "restore/source.h"

namespace torchcairn::hub {

struct SideFiles {
  std::vector<AssetFile> assets;  // Sorted, and without hashes.
  Omissions left_out;
};

// Accounts for everything in the directory, at any depth, that is not a file of one of the parts.
SideFiles side_files_of(const Found& found);

// Throws InvalidArgumentError if only a base model was found, beside which lies its adapter.
void check_lacks_no_adapter(const Found& found);

// An operation on every tensor does not reach these.
std::vector<AssetFile> weights_among_assets(Source& source);
// `done` is such as "cast".
void warn_of_weights_in_assets(Source& source, std::string_view done);

}  // namespace torchcairn::hub
