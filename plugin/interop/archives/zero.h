// A checkpoint of DeepSpeed's ZeRO, as a save of its engine would have stored it: "model" has the
// master weights, and "optimizer" their slots, with the engine's own state as its annex.
#pragma once

#include "interop/archives/contents.h"
#include "interop/file_set.h"

namespace torchcairn::archives {

// `locations` are as find_zero() gives them. Its errors name their files. Returns how many ranks
// have saved it.
int read_zero(Contents& contents, FileSet& files, const std::vector<Location>& locations);

}  // namespace torchcairn::archives
