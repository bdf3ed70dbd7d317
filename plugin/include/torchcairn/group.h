#pragma once

#include <optional>
#include <string>

#include "torchcairn/export.h"
#include "torchcairn/file_system.h"

namespace torchcairn {

// The ranks that save or restore together, and a key-value store that all of them reach. See
// store_group() and process_group() in distributed.h. All ranks must start the same operations in
// the same order. Methods are called from any thread, and none but broadcast() may block for long.
class TORCHCAIRN_API Group {
 public:
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
  virtual bool contains(const std::string& key) = 0;
  virtual void erase(const std::string& key) = 0;

  // Copies rank `root`'s bytes to all ranks. A group that has nothing faster than its store
  // returns false.
  virtual bool broadcast(MutableBytes /*data*/, int /*root*/) { return false; }
};

}  // namespace torchcairn
