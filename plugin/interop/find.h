// Finds what a path holds, without opening it.
#pragma once

#include "interop/formats.h"

namespace torchcairn {

// One saved state, in one format.
struct Part {
  Format format{};
  // What to read first: a file, the files of all ranks, or the shards that `index` names.
  std::vector<Location> files{};
  std::optional<Location> index{};
  std::string key{};  // Where it lies in the whole.
};

struct Found {
  std::vector<Part> parts{};
  std::optional<Location> directory{};  // Set if its other files belong to the checkpoint.

  Format format() const { return parts.front().format; }
};

// A trainer's directory stands for its weights, unless `wanted` has a key that starts like another
// of its files, such as "optimizer". Then those that are wanted are parts, and the weights "model".
// If there is no checkpoint at `location`, the error says what is there instead.
Found find_checkpoint(const Location& location, const std::vector<std::string>& wanted = {});

// Whether a folder holds a checkpoint that does not belong to the one in its parent.
bool is_separate_checkpoint(const Location& folder);

}  // namespace torchcairn
