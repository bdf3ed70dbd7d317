#pragma once

#include "format/little_endian.h"
#include "interop/tensorflow/crc32c.h"
#include "interop/tensorflow/table.h"
#include "storage/location.h"

namespace torchcairn::test {

// A TensorFlow index with one block of data, of any type and contents, and with sound checksums.
inline std::string table_around(const std::string& block, char type) {
  std::string file;
  const auto add = [&](const std::string& contents, char its_type) {
    std::string handle;
    append_varint(handle, file.size());
    append_varint(handle, contents.size());
    file += contents + its_type;
    append_fixed(file, masked(extend_crc32c(0, bytes_of(contents + its_type))));
    return handle;
  };
  const std::string one_restart("\0\0\0\0\1\0\0\0", 8);
  const std::string data = add(block, type);
  const std::string entry = {'\0', '\1', static_cast<char>(data.size()), 'z'};
  std::string footer = add(one_restart, 0);
  footer += add(entry + data + one_restart, 0);
  footer.resize(40);
  return file + footer + "\x57\xfb\x80\x8b\x24\x75\x47\xdb";
}

}  // namespace torchcairn::test
