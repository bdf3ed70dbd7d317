#pragma once

#include <mutex>
#include <set>

#include "storage/location.h"

namespace torchcairn {

// The checkpoints in one node's directory, by name, and which of them have to stay. It removes only
// what it has listed or been told of, so two lives of a job never clear away each other's new
// steps. A failure to remove is logged. Thread-safe.
class NodeFolder {
 public:
  // One rank of each node `removes`. The others only keep the books.
  NodeFolder(Location directory, bool removes)
      : directory_(std::move(directory)), removes_(removes) {}

  // Looks at the directory, and returns the names that have a manifest.
  std::vector<std::string> list();
  // One that is being written. It stays until the next keep_only() or drop().
  void add(const std::string& name);
  void drop(const std::string& name);

  // Says what recovery needs. Nothing goes before sweep().
  void keep_only(std::set<std::string> names);
  void sweep();

  // The checkpoint stays in any case, until each hold is released.
  void hold(const std::string& name);
  void release(const std::string& name);

 private:
  Location directory_;
  bool removes_;
  std::mutex mutex_;
  std::set<std::string> present_;
  std::set<std::string> kept_;
  std::multiset<std::string> held_;
};

}  // namespace torchcairn
