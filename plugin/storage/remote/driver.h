// The seam between the core and the optional library that holds the remote drivers. Both come from
// the same sources, so C++ types and exceptions cross it.
#pragma once

#include <string_view>

#include "torchcairn/file_system.h"

namespace torchcairn {

// Whether the driver is the one to handle "<scheme>://".
bool is_remote_scheme(std::string_view scheme);

// The file system of a URL's bucket or name node. Loads the driver if need be, and throws a
// StorageError that says what to install if that fails.
std::shared_ptr<FileSystem> remote_file_system(const std::string& scheme, const std::string& url);

// Waits before a retry. It throws if the work is cancelled meanwhile, which only the core can know.
using Pause = void (*)(double seconds);

// The library's exports. The core calls the second only if the first matches its own.
extern "C" TORCHCAIRN_API const char* torchcairn_driver_version();

// `host` is a bucket, or a name node with its port.
extern "C" TORCHCAIRN_API void torchcairn_connect(const std::string& scheme,
                                                  const std::string& host, Pause pause,
                                                  std::shared_ptr<FileSystem>& connected);

}  // namespace torchcairn
