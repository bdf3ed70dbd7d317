// The writing side of a format, as Source is the reading side.
#pragma once

#include "interop/convert/conversion.h"
#include "storage/location.h"

namespace torchcairn {

// Writes one conversion, which must outlive it, and notes in its report what the format has no
// place for.
class FormatWriter {
 public:
  virtual ~FormatWriter() = default;

  // Call once. Throws AlreadyExistsError rather than replace anything. The result is durable on
  // return; after a failure there is none.
  virtual void write(const Location& destination) = 0;
};

// Writes a directory in torchcairn's own format.
std::unique_ptr<FormatWriter> native_writer(Conversion& conversion);

}  // namespace torchcairn
