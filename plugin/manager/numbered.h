#pragma once

#include <optional>
#include <string>

namespace torchcairn {

// For checkpoints named "<prefix>-<number>": the one with the highest number, or nothing.
std::optional<std::string> latest_numbered(const std::string& prefix);

}  // namespace torchcairn
