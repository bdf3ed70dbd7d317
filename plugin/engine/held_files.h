#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "engine/reader.h"
#include "storage/location.h"

namespace torchcairn {

// Keeps the files of a checkpoint open between uses, so that reads survive its deletion. It takes a
// small share of the process's descriptors; further files are opened for each use. Thread-safe.
class HeldFiles {
 public:
  using File = std::shared_ptr<const OpenFile>;

  HeldFiles();

  // If `open` fails, perhaps for want of descriptors, all files are let go and it is tried again.
  File get(const std::string& path, const std::function<File()>& open);
  // Throws CorruptionError if it is missing or visibly damaged.
  File get(const Location& directory, const DataFile& file);
  // Opens as many as it can keep. Damage is left for whoever comes to need that file.
  void hold(const Location& directory, std::span<const DataFile> files);
  bool is_full();
  void clear() {
    const std::scoped_lock lock(mutex_);
    files_.clear();
  }

 private:
  std::mutex mutex_;
  size_t capacity_;
  std::map<std::string, File> files_;
};

}  // namespace torchcairn
