// Finds the checkpoints of which each rank has written a torch.save file of its own.
#pragma once

#include "interop/find.h"

namespace torchcairn {

// `files` are the names of those in the directory.

// In a tag's folder, or in the one that the file "latest" names. Its files are those of the model,
// and then those of the optimizer, each in the order of the ranks. Throws CorruptionError if a
// rank's is missing, and UnsupportedError if there is more than ZeRO.
std::optional<Part> find_zero(const Location& directory, const std::vector<std::string>& files);

bool is_zero_tag(const Location& folder);

// verl's, as the parts "model" and perhaps "optimizer". Throws as above.
std::vector<Part> find_sliced(const Location& directory, const std::vector<std::string>& files);

// The rank in the name of a file of either kind.
std::optional<int64_t> rank_in_name(std::string_view name);
std::string renamed_for_rank(std::string name, int64_t rank);

constexpr std::string_view kZeroOptimizerSuffix = "_optim_states.pt";

}  // namespace torchcairn
