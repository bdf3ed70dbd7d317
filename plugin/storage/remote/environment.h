#pragma once

#include <cstdlib>
#include <string>

namespace torchcairn {

// The value of the first of these variables that has one.
inline std::string setting(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);  // NOLINT(*-mt-unsafe): nothing here sets one.
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

}  // namespace torchcairn
