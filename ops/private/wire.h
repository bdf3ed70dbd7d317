// How users' plain values, and the keys that they chose, cross between Python and C++. Neither fits
// a TorchScript type: a value may be of any type, and a key of any bytes. The package's
// _native/wire.py is the other half. Nothing stores this form.
//
// A value is a tag, then what the tag calls for. Counts, integers and doubles take 8 bytes.
//   N T F   None, True, False        i d   an integer, a double      s   a count, then bytes
//   l       a count, then values     I D   a count, then integers or doubles
//   S       like s: strings joined by NUL
//   P       a count, then two lists of that length, whose items take turns
//   t       like s: the name of a type; then a value
#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "restore/library_files.h"
#include "torchcairn/value.h"

namespace torchcairn::ops {

// The bytes as a tensor, since Python would decode a string.
at::Tensor to_wire(const Value& value);

template <typename T>
Value value_of(const std::optional<T>& maybe) {
  return maybe ? Value(*maybe) : Value();
}

template <typename T>
Value value_of(const std::map<std::string, T>& map) {
  return Value::dict({map.begin(), map.end()});
}

// [the path, the metadata, the number of ranks], which is 0 for a library's own checkpoint.
inline Value value_of(const ShownFiles& shown) {
  if (!shown.summary) return Value::list({Value::bytes(shown.path), Value(), 0});
  return Value::list(
      {Value::bytes(shown.path), shown.summary->metadata, shown.summary->world_size});
}

// Throws InvalidArgumentError.
Value from_wire(std::string_view bytes);

}  // namespace torchcairn::ops
