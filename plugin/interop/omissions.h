#pragma once

#include <map>
#include <string>

namespace torchcairn {

// Reasons, by key. What is not part of the state goes by a name in brackets, such as "[metadata]".
using Omissions = std::map<std::string, std::string>;

}  // namespace torchcairn
