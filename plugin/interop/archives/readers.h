// One reader for each kind of checkpoint that is made of zip archives and pickles.
#pragma once

#include "interop/archives/archive.h"
#include "interop/archives/contents.h"
#include "interop/file_set.h"

namespace torchcairn::archives {

// The directories of torch.distributed.checkpoint. .metadata is a pickle that places each box of
// a tensor in a .distcp file. Without collectives, each rank writes one for what it holds.
// Errors name their files. `files` must outlive `contents`.
void read_dcp(Contents& contents, FileSet& files, const std::vector<Location>& indexes);

// The weights in a .pt2 archive: the state dict of each exported program.
void read_exported(Contents& contents, Archive& archive);

// The state in a TorchScript archive: a scripted module's, or what torch::save was given.
void read_script(Contents& contents, Archive& archive);

// A set of torch.save files of one dict, each with one rank's slices of its DTensors.
// `locations` are in the order of the ranks. Its errors name their files.
void read_slices(Contents& contents, FileSet& files, const std::vector<Location>& locations);

// A checkpoint of DeepSpeed's ZeRO, as a save of its engine would have stored it: "model" has the
// master weights, and "optimizer" their slots, with the engine's own state as its annex.
// `locations` are as find_zero() gives them. Its errors name their files. Returns how many ranks
// have saved it.
int read_zero(Contents& contents, FileSet& files, const std::vector<Location>& locations);

}  // namespace torchcairn::archives
