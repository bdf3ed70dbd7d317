#pragma once

#include <string>
#include <string_view>

namespace torchcairn {

// A private directory under $TMPDIR that is removed with all in it.
class TemporaryDirectory {
 public:
  // Throws StorageError.
  TemporaryDirectory();
  ~TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;

  const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return (path_ + '/').append(name); }

 private:
  std::string path_;
};

}  // namespace torchcairn
