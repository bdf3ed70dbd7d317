#pragma once

#include <string>
#include <string_view>

namespace torchcairn {

// A directory under $TMPDIR that is removed with all in it. It lies in a private one, and has the
// usual permissions itself, so that copies of its files are not taken to be private.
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
  std::string private_parent_;
  std::string path_;
};

}  // namespace torchcairn
