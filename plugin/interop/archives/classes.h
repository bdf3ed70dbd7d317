// What the code in an archive declares of its classes. Only there does it say which attributes are
// parameters and buffers.
#pragma once

#include <set>

#include "interop/archives/archive.h"
#include "interop/archives/pickle.h"

namespace torchcairn::archives {

struct ClassOutline {
  bool is_module = false;
  bool is_archive = false;    // A torch::serialize::OutputArchive, which poses as a module.
  bool packs_itself = false;  // An object is stored as whatever its __getstate__ returned.
  std::set<std::string, std::less<>> tensors{};  // The names of parameters and buffers.
};

class Classes {
 public:
  explicit Classes(Archive& archive) : archive_(archive) {}

  // Whether the object's class is written in C++, and so has no code in the archive.
  static bool is_native(const Item& object);

  // Throws CorruptionError if the archive lacks the object's class.
  const ClassOutline& of(const Item& object);

 private:
  using Outlines = std::map<std::string, ClassOutline, std::less<>>;

  Outlines read_file(std::string_view module);

  Archive& archive_;
  std::map<std::string, Outlines, std::less<>> by_module_;
};

}  // namespace torchcairn::archives
