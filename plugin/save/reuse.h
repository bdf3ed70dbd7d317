#pragma once

#include "engine/writer.h"

namespace torchcairn {

// Takes over those of this rank's data files in the `previous` checkpoint that hold nothing but
// unchanged pieces and are still sound, unless they have become too many. Returns the pieces that
// remain to be written, in two batches: those that will probably be unchanged next time, and the
// rest. With no previous checkpoint, or one that cannot be read, all remain.
std::vector<std::vector<TensorSlice>> reuse_unchanged(const std::optional<Location>& previous,
                                                      int rank, std::vector<TensorSlice> pieces,
                                                      DataWriter& writer);

// Takes over the file of that name in `previous` if the plan would give the same, and says whether
// it has.
bool reuse_exposed_file(const std::optional<Location>& previous, const FilePlan& plan,
                        DataWriter& writer);

}  // namespace torchcairn
