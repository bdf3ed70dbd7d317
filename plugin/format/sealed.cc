#include "format/sealed.h"

#include <algorithm>

#include "format/codec.h"
#include "format/hash.h"
#include "torchcairn/errors.h"

namespace torchcairn {

std::string seal(const Value& value) {
  const std::string body = encode(value);
  return hash_of(body) + body;
}

Value unseal(std::string_view bytes) {
  const std::string_view body = bytes.substr(std::min(bytes.size(), kHashSize));
  if (!bytes.starts_with(hash_of(body))) throw CorruptionError("it does not match its checksum");
  Value value;
  decode(body, value);
  return value;
}

}  // namespace torchcairn
