#include "engine/held_files.h"

#include <sys/resource.h>

#include "base/text.h"
#include "format/hash.h"
#include "storage/lfs_pointer.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

size_t share_of_descriptors() {
  constexpr rlim_t kMost = 256;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min(limit.rlim_cur / 4, kMost);
}

HeldFiles::File open_and_check(const Location& location, const DataFile& expected) {
  const auto opened = std::make_shared<OpenFile>();
  try {
    opened->file = location.open();
  } catch (const NotFoundError&) {
    throw CorruptionError(location.quoted() + " is missing");
  }
  if (opened->file->size() != expected.size) {
    refuse_lfs_pointer(location, *opened->file);
    throw CorruptionError(formatted("{} has {} bytes instead of {}", location.quoted(),
                                    opened->file->size(), expected.size));
  }
  opened->hashes = expected.exposed_as.empty()
                       ? read_range(*opened->file, expected.table_offset, expected.table_size())
                       : expected.table;
  if (hash_of(opened->hashes) != expected.table_hash ||
      hash_of(read_range(*opened->file, 0, expected.header_size)) != expected.header_hash) {
    throw CorruptionError(
        formatted("the header or hash table of {} fails its checksum", location.quoted()));
  }
  return opened;
}

}  // namespace

HeldFiles::HeldFiles() : capacity_(share_of_descriptors()) {}

HeldFiles::File HeldFiles::get(const std::string& path, const std::function<File()>& open) {
  std::unique_lock lock(mutex_);
  if (const auto held = files_.find(path); held != files_.end()) return held->second;
  const bool holds_any = !files_.empty();
  lock.unlock();
  try {
    File opened = open();
    lock.lock();
    if (files_.size() < capacity_) files_.emplace(path, opened);
    return opened;
  } catch (const StorageError&) {
    if (!holds_any) throw;
  }
  lock.lock();
  capacity_ = 0;
  files_.clear();
  lock.unlock();
  return open();
}

HeldFiles::File HeldFiles::get(const Location& directory, const DataFile& file) {
  const Location location = directory / file.name;
  return get(location.path(), [&] { return open_and_check(location, file); });
}

void HeldFiles::hold(const Location& directory, std::span<const DataFile> files) {
  for (const DataFile& file : files) {
    try {
      if (!is_full()) get(directory, file);
    } catch (const CorruptionError&) {
      continue;
    }
  }
}

bool HeldFiles::is_full() {
  const std::scoped_lock lock(mutex_);
  return files_.size() >= capacity_;
}

}  // namespace torchcairn
