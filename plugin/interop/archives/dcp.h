// The directories of torch.distributed.checkpoint. .metadata is a pickle that places each chunk of
// a tensor in a .distcp file. Without collectives, each rank writes one for what it holds.
#pragma once

#include "interop/archives/contents.h"
#include "interop/file_set.h"

namespace torchcairn::archives {

// Its errors name their files. `files` must outlive `contents`.
void read_dcp(Contents& contents, FileSet& files, const std::vector<Location>& indexes);

}  // namespace torchcairn::archives
