// Metadata and assets that a checkpoint is given after its commit. Its tensors stay as they are.
#pragma once

#include "storage/location.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Takes the metadata and the assets of `extras`, atomically and durably. Two dicts of metadata are
// joined, and otherwise the new one counts. Throws as write_assets() and amend_manifest() do.
void add_extras(const Location& checkpoint, const std::string& save_id, const SaveOptions& extras);

}  // namespace torchcairn
