// How plain values cross between the Python package and its private ops. The package's _wire.py is
// the other half. Nothing stores this form.
//
// A value is a tag, then what the tag calls for. Counts, integers and doubles take 8 bytes.
//   N T F   None, True, False        i d   an integer, a double      s   a count, then bytes
//   l       a count, then values     I D   a count, then integers or doubles
//   S       like s: strings joined by NUL                            t   like s: a type, then a
//   value
#pragma once

#include "torchcairn/value.h"

namespace torchcairn::shim {

std::string to_wire(const Value& value);

// Throws InvalidArgumentError.
Value from_wire(std::string_view bytes);

}  // namespace torchcairn::shim
