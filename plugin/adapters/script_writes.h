// Which attributes of a TorchScript module its methods change.
#pragma once

#include <ATen/core/class_type.h>

#include <set>

namespace torchcairn {

class ScriptWrites {
 public:
  // Reads the methods of `module`, and of the modules within it.
  explicit ScriptWrites(const c10::ClassType& module);

  // Whether a method may give the attribute another value, or may change the one that it has.
  bool changes(const c10::ClassType& owner, const std::string& name) const {
    return changed_.contains({&owner, name}) || replaces(owner, name);
  }
  // The first of the two. `+=` on a tensor is the second.
  bool replaces(const c10::ClassType& owner, const std::string& name) const {
    return replaced_.contains({&owner, name});
  }

 private:
  using Attributes = std::set<std::pair<const c10::ClassType*, std::string>>;

  Attributes changed_;
  Attributes replaced_;
};

}  // namespace torchcairn
