#pragma once

#include <optional>
#include <string>
#include <vector>

#include "torchcairn/export.h"
#include "torchcairn/file_system.h"

namespace torchcairn {

// The ranks that save or restore together, and a key-value store that all of them reach. See
// store_group() and process_group() in distributed.h. All ranks must start the same operations in
// the same order. Methods are called from torchcairn's own threads, several at a time. One that
// does not return fails the operation with GroupError, and keeps the group alive until it does.
class TORCHCAIRN_API Group {
 public:
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
  virtual bool contains(const std::string& key) = 0;
  virtual void erase(const std::string& key) = 0;

  // A store that does these in one request should override them: rank 0 calls them with a key for
  // each rank.
  // The values in order, or nothing unless all are there. None is erased during the call.
  virtual std::optional<std::vector<std::string>> get_all(const std::vector<std::string>& keys);
  virtual void set_all(const std::vector<std::string>& keys,
                       const std::vector<std::string>& values);

  // Returns the value that was there instead, if any. This settles the outcome when a rank gives up
  // just as rank 0 answers, so a store that can do it atomically should override it.
  virtual std::optional<std::string> set_if_absent(const std::string& key,
                                                   const std::string& value);

  // Copies rank `root`'s bytes to all ranks. A group that has nothing faster than its store
  // returns false.
  virtual bool broadcast(MutableBytes /*data*/, int /*root*/) { return false; }

  // On which of `devices`, such as "cuda:1", it can broadcast without a copy to the host, if any.
  virtual std::optional<std::string> broadcast_device(const std::vector<std::string>& /*devices*/) {
    return std::nullopt;
  }
  // The same as broadcast(), for `data` on that device. It is queued on the current stream.
  virtual void broadcast_on(const std::string& /*device*/, MutableBytes /*data*/, int /*root*/) {}
};

}  // namespace torchcairn
