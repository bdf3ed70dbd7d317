// A set of torch.save files of one dict, each with one rank's slices of its DTensors.
#pragma once

#include "interop/archives/contents.h"
#include "interop/file_set.h"

namespace torchcairn::archives {

// `locations` are in the order of the ranks. Its errors name their files.
void read_slices(Contents& contents, FileSet& files, const std::vector<Location>& locations);

}  // namespace torchcairn::archives
