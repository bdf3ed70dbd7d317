// Side files, in <save id>-assets/.
#pragma once

#include "format/records.h"
#include "storage/location.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Writes and syncs the assets. A directory's files go below its name, or at the top for "".
// None is more readable than its original, or than the asset that it replaces. Each of
// `kept` is written unless a file of `assets` has its name.
std::vector<AssetFile> write_assets(const Location& directory,
                                    const std::map<std::string, Asset>& assets,
                                    const std::map<std::string, Asset>& kept = {});

// Passes the file to `take` a part at a time. Throws CorruptionError, at the latest after the last
// part, if it is missing or damaged.
void stream_asset_file(const Location& directory, const AssetFile& asset,
                       const std::function<void(std::string_view)>& take);

}  // namespace torchcairn
