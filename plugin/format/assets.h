// Side files, in <save id>-assets/.
#pragma once

#include "format/records.h"
#include "storage/location.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Writes and syncs the assets. A directory's files go below its name, or at the top for "".
std::vector<AssetFile> write_assets(const Location& directory,
                                    const std::map<std::string, Asset>& assets);

// Both throw CorruptionError if the file is missing or damaged.
std::string read_asset_file(const Location& directory, const AssetFile& asset);
void verify_asset_file(const Location& directory, const AssetFile& asset);

}  // namespace torchcairn
