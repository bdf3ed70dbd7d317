// Output for programs. Subcommands build a Value, so saved values fit in as they are.
#pragma once

#include <optional>

#include "format/summary.h"
#include "torchcairn/errors.h"

namespace torchcairn::cli {

// Strict JSON in ASCII. What JSON lacks becomes a string: "NaN", "Infinity" or "-Infinity" for
// those numbers, and anything else as Python prints it.
void print_json(const Value& value);

// None unless the text is JSON.
Value parse_json(const std::string& text);

template <typename T>
Value value_or_none(const std::optional<T>& thing) {
  return thing ? Value(*thing) : Value();
}

// {"kind": "NotFoundError", "message": ...}
Value error_value(const CheckpointError& error);

// The fields that `ls` and `show` share.
Value::Items summary_items(const Summary& summary);

}  // namespace torchcairn::cli
