#pragma once

#include <algorithm>
#include <functional>
#include <string_view>

#include "torchcairn/file_system.h"

namespace torchcairn {

// A path, and the file system that it is on.
class Location {
 public:
  // Takes a local path or a URL. A relative path is made absolute now, so that a later chdir does
  // not move a save that is under way.
  static Location resolve(const std::string& path);

  Location(std::shared_ptr<FileSystem> file_system, std::string path)
      : file_system_(std::move(file_system)), path_(std::move(path)) {}

  FileSystem& fs() const { return *file_system_; }
  const std::string& path() const { return path_; }
  std::string name() const { return path_.substr(path_.rfind('/') + 1); }
  // The path for a message.
  std::string quoted() const;

  Location operator/(std::string_view name) const;
  // Nothing at the root.
  std::optional<Location> parent() const;
  // The parent, where the root is its own.
  Location directory() const { return parent().value_or(*this); }

  bool is_on_object_store() const { return fs().traits().is_object_store; }
  // For many small requests: several on an object store, and one at a time on a disk.
  size_t requests_at_once() const { return std::max<size_t>(fs().traits().concurrency, 1); }

  std::optional<FileInfo> stat() const { return fs().stat(path_); }
  std::vector<FileInfo> list() const { return fs().list(path_); }
  std::unique_ptr<ReadableFile> open() const { return fs().open(path_); }

 private:
  std::shared_ptr<FileSystem> file_system_;
  std::string path_;
};

inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

// Up to `size` bytes: fewer where the file ends.
std::string read_range(const ReadableFile& file, uint64_t offset, uint64_t size);

// Writes and finishes a file.
void write_file(const Location& file, std::string_view contents,
                WriteMode mode = WriteMode::kCreate);

// Passes a file to `take` a part at a time.
void stream_file(const ReadableFile& file, const std::function<void(std::string_view)>& take);

// Writes and finishes a new file, which may be on another file system.
void copy_file(const Location& from, const Location& to);

// Sets the time of a file or a directory, where that is possible.
void set_modified(const Location& place, double seconds_since_1970);
// Throws UnsupportedError, ending in `advice`, if the file system cannot hold a file of this size.
void check_file_size(const Location& file, uint64_t size, std::string_view advice);

// Creates the empty file `name` by way of `draft`, with the calls that a commit needs later. Throws
// StorageError, and removes the draft, where those fail, as they do on some mounted buckets.
void create_by_renaming(const Location& draft, const Location& name);

// Creates a directory and its missing parents, durably. Says whether it was missing.
bool make_directories(const Location& directory);

// Removes a directory and all in it, without following links.
void remove_tree(const Location& directory);
// The same for entries that the listing of `directory` has given, which may be files, with up to
// `threads` requests at a time.
void remove_entries(const Location& directory, std::span<const FileInfo> entries,
                    size_t threads = 1);

}  // namespace torchcairn
