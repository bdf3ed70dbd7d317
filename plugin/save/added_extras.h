// Metadata and assets that a checkpoint is given after its commit. Its tensors stay as they are.
#pragma once

#include "storage/location.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Dicts are joined at any depth, and of two other values the later counts. Throws
// AlreadyExistsError if only one of the two is a dict.
Value joined_metadata(const Value& earlier, const Value& later);

// Takes the metadata and the assets of `extras`, atomically and durably. Throws as write_assets()
// and amend_manifest() do.
void add_extras(const Location& checkpoint, const std::string& save_id, const SaveOptions& extras);

}  // namespace torchcairn
