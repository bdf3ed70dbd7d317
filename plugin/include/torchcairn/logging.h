#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "torchcairn/export.h"

namespace torchcairn {

enum class LogLevel : uint8_t { kInfo, kWarning };

using LogCallback = std::function<void(LogLevel, const std::string& line)>;

// Receives one line for each save, prune, resume and fallback. It is called from any thread, one
// call at a time, and must not call torchcairn. Without a callback, warnings go to standard error.
TORCHCAIRN_API void set_log_callback(LogCallback callback);

}  // namespace torchcairn
