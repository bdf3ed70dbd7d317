// Output for programs.
#pragma once

#include <nlohmann/json.hpp>

#include <optional>

#include "format/summary.h"
#include "torchcairn/errors.h"

namespace torchcairn::cli {

using Json = nlohmann::ordered_json;

// What JSON lacks becomes a string: "NaN", "Infinity" or "-Infinity" for those numbers, and
// anything else as Python prints it. So pass any double through this, or a NaN would print as null.
Json json_of(const Value& value);

template <typename T>
Json or_null(const std::optional<T>& thing) {
  return thing ? Json(*thing) : Json();
}

// {"kind": "NotFoundError", "message": ...}
Json error_json(const CheckpointError& error);

// The fields that `ls` and `show` share.
Json summary_json(const Summary& summary);

// In ASCII. Bytes that are not UTF-8 become U+FFFD.
void print_json(const Json& json);

}  // namespace torchcairn::cli
