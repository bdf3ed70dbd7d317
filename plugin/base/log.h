#pragma once

#include <string>

#include "torchcairn/logging.h"

namespace torchcairn {

// Neither throws, whatever the user's callback does.
void log_info(const std::string& line) noexcept;
void log_warning(const std::string& line) noexcept;

}  // namespace torchcairn
