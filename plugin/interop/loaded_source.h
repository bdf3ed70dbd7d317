#pragma once

#include "restore/source.h"

namespace torchcairn {

// What torch.load has made of a file with classes that the user has allowed. `as_saved` is as for
// normalise_keys(). Throws UnsupportedError for a tensor that is not all there.
std::shared_ptr<Source> loaded_source(std::string path, LiveState state,
                                      const std::vector<std::string>& as_saved);

}  // namespace torchcairn
