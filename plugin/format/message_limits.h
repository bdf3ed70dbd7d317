// Checks a protobuf message against the limits before it is parsed, because two of its bytes can
// take a hundred in memory.
#pragma once

#include <string_view>
#include <vector>

#include "base/limits.h"

namespace torchcairn {

// The fields of a message that hold further fields. The lite runtime has no reflection to tell.
struct MessageShape {
  struct Field {
    int number;
    const MessageShape* message;  // Null for packed integers.
    size_t most = kMaxFields;
    std::string_view plural = "fields";
  };

  std::vector<Field> fields;
};

// Throws CorruptionError, naming no file, if `bytes` are malformed or past a limit.
void check_message_limits(std::string_view bytes, const MessageShape& outline);

}  // namespace torchcairn
