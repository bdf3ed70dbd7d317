// Between an Audience and the modes, groups and access lists of local files.
#pragma once

#include <sys/types.h>

#include <string>

#include "storage/audience.h"

namespace torchcairn {

// Everyone if there is nothing at `path`.
Audience local_audience(const std::string& path);

// The mode to create the file `path` with. It leaves out a group that the file would not get.
mode_t creation_mode(const std::string& path, const Audience& audience);

// Gives a new file the group that creation_mode() has left out. If that fails, the file stays its
// owner's alone.
void open_to_group(int descriptor, const Audience& audience);

}  // namespace torchcairn
