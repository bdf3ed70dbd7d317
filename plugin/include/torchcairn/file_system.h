// All of torchcairn's file access goes through this interface.
//
// A failure is a StorageError that names the path, or a NotFoundError where noted. A FileSystem and
// a ReadableFile are used from many threads at once, a WritableFile from one at a time. Paths are
// absolute, with '/' between names; those of a registered scheme keep their "scheme://".
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "torchcairn/export.h"

namespace torchcairn {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

class TORCHCAIRN_API ReadableFile {
 public:
  virtual ~ReadableFile() = default;

  // The size when the file was opened.
  virtual uint64_t size() const = 0;

  // Fills `parts`, in order, from `offset` on. Returns the number of bytes read, which is short
  // only at the end of the file. May throw NotFoundError if the file has been removed, and
  // ReplacedError if another has taken its name.
  virtual uint64_t read(uint64_t offset, std::span<const MutableBytes> parts) const = 0;

  // The same file, for one thread that is about to read these bytes from first to last, if that
  // spares requests. It must not outlive this one.
  virtual std::unique_ptr<ReadableFile> in_order(uint64_t /*offset*/, uint64_t /*size*/) const {
    return nullptr;
  }
  // The same for bytes that nobody will read again soon, if it can keep them out of a cache. That
  // takes so much memory.
  static constexpr size_t kMemoryPastCache = size_t{2} << 20U;
  virtual std::unique_ptr<ReadableFile> past_cache(uint64_t /*offset*/, uint64_t /*size*/) const {
    return nullptr;
  }
};

// Destroying a file before finish() abandons it: any part of it may remain.
class TORCHCAIRN_API WritableFile {
 public:
  virtual ~WritableFile() = default;

  // The caller may reuse the memory when this returns.
  virtual void append(std::span<const Bytes> parts) = 0;

  // Makes the contents durable and closes the file. Its name is durable once its directory has
  // been synced.
  virtual void finish() = 0;
};

struct FileInfo {
  std::string name;  // Without its directory.
  bool is_directory = false;
  bool is_link = false;  // The other fields describe the link's target.
  uint64_t size = 0;
  double modified = 0;  // Seconds since 1970.
};

struct FileSystemTraits {
  // An object store has no rename, and shows a file all at once when it is finished. Its listings
  // must show every change that has been answered. Its requests may take effect late or twice.
  bool is_object_store = false;
  // How much to ask for in one read, and the largest gap worth reading to save a request.
  size_t read_size = size_t{8} << 20U;
  size_t read_gap = 0;
  // How many requests to keep in flight. Zero means one for each core.
  size_t concurrency = 0;
  // The memory that each file holds while it is being written. It counts against the budget.
  size_t write_buffer = 0;
  // The most bytes that one file can have. Zero means no limit.
  uint64_t largest_file = 0;
  // How many files remove_all() takes in one request.
  size_t removal_batch = 1;
};

enum class WriteMode : uint8_t {
  kCreate,    // The file must not exist, except on an object store, where it is replaced.
  kExisting,  // The file must exist and be empty. Throws NotFoundError otherwise.
};

class TORCHCAIRN_API FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual FileSystemTraits traits() const { return {}; }

  // Throws NotFoundError.
  virtual std::unique_ptr<ReadableFile> open(const std::string& path) = 0;
  virtual std::unique_ptr<WritableFile> write(const std::string& path, WriteMode mode) = 0;

  // Nothing if there is no such file or directory.
  virtual std::optional<FileInfo> stat(const std::string& path) = 0;
  // In any order. Empty if there is no such directory.
  virtual std::vector<FileInfo> list(const std::string& directory) = 0;

  // The parent must exist. Succeeds if the directory exists.
  virtual void make_directory(const std::string& path) = 0;
  // Makes the creations, renames and removals in a directory durable.
  virtual void sync_directory(const std::string& path) = 0;

  // Replaces `to` atomically. Throws NotFoundError if `from` is gone.
  virtual void rename(const std::string& from, const std::string& to) = 0;
  // Removes a file or a link, never the link's target. Succeeds if there is none.
  virtual void remove(const std::string& path) = 0;
  // Removes a directory if it exists and is empty.
  virtual void remove_directory(const std::string& path) = 0;

  // Gives a finished file a second name, and says whether that was possible.
  virtual bool link(const std::string& /*existing*/, const std::string& /*path*/) { return false; }

  // The same, but the second may also be a copy that the store makes by itself.
  virtual bool copy(const std::string& existing, const std::string& path) {
    return link(existing, path);
  }

  // Whether look-ups and listings at this path, which need not exist, may come from a cache that
  // other hosts' changes do not clear.
  virtual bool may_be_stale(const std::string& /*path*/) { return false; }
  // If so: has the directory's next listing come from the server, as far as it can.
  virtual void forget_listing(const std::string& /*directory*/) {}

  // These keep long runs quick, where a file system can do better than with list() and remove().
  // The names that list() gives.
  virtual std::vector<std::string> names(const std::string& directory) {
    std::vector<std::string> found;
    for (FileInfo& entry : list(directory)) found.push_back(std::move(entry.name));
    return found;
  }
  // The relative paths of all files at any depth, if that takes no request for each directory.
  virtual std::optional<std::vector<std::string>> files_below(const std::string& /*directory*/) {
    return std::nullopt;
  }
  // The entries whose names start with `prefix`.
  virtual std::vector<FileInfo> list_starting_with(const std::string& directory,
                                                   std::string_view prefix) {
    std::vector<FileInfo> found = list(directory);
    std::erase_if(found, [&](const FileInfo& entry) { return !entry.name.starts_with(prefix); });
    return found;
  }
  // Up to `removal_batch` files, in any order.
  virtual void remove_all(std::span<const std::string> paths) {
    for (const std::string& path : paths) remove(path);
  }
};

TORCHCAIRN_API std::shared_ptr<FileSystem> local_file_system();

// Sends paths that start with "<scheme>://" to `file_system`. Null removes the scheme. Thread-safe;
// operations under way keep the file system that they began with.
TORCHCAIRN_API void register_file_system(const std::string& scheme,
                                         std::shared_ptr<FileSystem> file_system);

}  // namespace torchcairn
