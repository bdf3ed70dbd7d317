// Side files, in <save id>-assets/.
#pragma once

#include "format/records.h"
#include "storage/location.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Replaces the asset of that name. A directory without a name replaces only the files that it has.
void lay_over(std::map<std::string, Asset>& assets, const std::string& name, Asset asset);

// Writes and syncs the assets. A directory's files go below its name, or at the top for "".
// None is more readable than its original, or than the asset that it replaces.
//
// `present` are those that the directory has already, which a reader may rely on at any moment. The
// result leaves them out, and it throws AlreadyExistsError if one is given with other contents.
//
// `on_missed_asset` hears why a part of an optional asset is left out. Without it, that is a
// warning.
std::vector<AssetFile> write_assets(const Location& directory,
                                    const std::map<std::string, Asset>& assets,
                                    std::optional<std::span<const AssetFile>> present = {},
                                    const std::function<void(std::string)>& on_missed_asset = {});

// Only rank 0's assets are stored. Throws InvalidArgumentError if `rank` has named another.
void check_first_rank_has(const SaveOptions& options, int rank, const Value& asset_names);

// Passes the file to `take` a part at a time. Throws CorruptionError, at the latest after the last
// part, if it is missing or damaged.
void stream_asset_file(const Location& directory, const AssetFile& asset,
                       const std::function<void(std::string_view)>& take);
// Throws CorruptionError if it is missing or damaged.
void check_asset_file(const Location& directory, const AssetFile& asset);

}  // namespace torchcairn
