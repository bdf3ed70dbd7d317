#include "storage/remote/arrow_file_system.h"

#include <arrow/filesystem/filesystem.h>
#include <arrow/io/interfaces.h>
#include <arrow/util/io_util.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>
#include <utility>

#include "base/limits.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using Stream = std::shared_ptr<arrow::io::OutputStream>;

// Arrow has one status code for nearly all failures. The store's own code is in the text.
bool mentions(const arrow::Status& status, std::initializer_list<std::string_view> codes) {
  return std::ranges::any_of(codes, [&](std::string_view code) {
    return status.message().find(code) != std::string::npos;
  });
}

bool is_missing(const arrow::Status& status) {
  return arrow::internal::ErrnoFromStatus(status) == ENOENT ||
         mentions(status, {"AWS Error NO_SUCH_KEY"});
}

// A stream's destructor completes its upload, which would publish half a file. So a stream that
// could not be aborted is never destroyed.
void keep_for_ever(Stream stream) {
  static auto* mutex = new std::mutex();
  static auto* streams = new std::vector<Stream>();
  const std::scoped_lock lock(*mutex);
  streams->push_back(std::move(stream));
}

FileInfo info_of(const arrow::fs::FileInfo& info) {
  return {info.base_name(), info.IsDirectory(), false,
          static_cast<uint64_t>(std::max<int64_t>(info.size(), 0)),
          std::max(std::chrono::duration<double>(info.mtime().time_since_epoch()).count(), 0.0)};
}

class ArrowFileSystem final : public FileSystem,
                              public std::enable_shared_from_this<ArrowFileSystem> {
 public:
  explicit ArrowFileSystem(ArrowStore store) : store_(std::move(store)) {}
  ArrowFileSystem(const ArrowFileSystem&) = delete;
  ArrowFileSystem& operator=(const ArrowFileSystem&) = delete;
  ~ArrowFileSystem() override { abort_stranded(); }

  // A request's latency equals the transfer of a megabyte or two. The threads mostly wait, so their
  // number does not depend on the cores.
  FileSystemTraits traits() const override {
    return {.is_object_store = is_object_store(),
            .read_size = 16 * kMiB,
            .read_gap = kMiB,
            .concurrency = 8,
            .write_buffer = store_.write_buffer,
            .largest_file = store_.largest_file};
  }

  std::unique_ptr<ReadableFile> open(const std::string& path) override;
  std::unique_ptr<WritableFile> write(const std::string& path, WriteMode mode) override;

  std::optional<FileInfo> stat(const std::string& path) override {
    const arrow::fs::FileInfo info = checked(files().GetFileInfo(inner(path)), "look at", path);
    if (info.type() != arrow::fs::FileType::NotFound) return info_of(info);
    check_bucket();
    return std::nullopt;
  }

  std::vector<FileInfo> list(const std::string& directory) override {
    arrow::fs::FileSelector selector;
    selector.base_dir = inner(directory);
    selector.allow_not_found = true;
    selector.recursive = !store_.lists_prefixes;
    std::map<std::string, FileInfo> by_name;
    for (const auto& info : checked(files().GetFileInfo(selector), "list", directory)) {
      FileInfo entry = info_of(info);
      if (selector.recursive) {
        const std::string below = info.path().substr(selector.base_dir.size() + 1);
        const size_t slash = below.find('/');
        if (slash != std::string::npos) entry = {below.substr(0, slash), /*is_directory=*/true};
      }
      if (!entry.name.empty()) by_name.emplace(entry.name, entry);
    }
    std::vector<FileInfo> entries;
    for (auto& [name, entry] : by_name) entries.push_back(std::move(entry));
    if (entries.empty()) check_bucket();
    return entries;
  }

  std::optional<std::vector<std::string>> files_below(const std::string& directory) override {
    if (!is_object_store()) return std::nullopt;
    arrow::fs::FileSelector selector;
    selector.base_dir = inner(directory);
    selector.allow_not_found = selector.recursive = true;
    std::vector<std::string> paths;
    for (const auto& info : checked(files().GetFileInfo(selector), "list", directory)) {
      if (info.IsFile()) paths.push_back(info.path().substr(selector.base_dir.size() + 1));
    }
    if (paths.empty()) check_bucket();
    return paths;
  }

  void make_directory(const std::string& path) override {
    if (!is_object_store()) check(files().CreateDir(inner(path), false), "create", path);
  }

  // These stores answer only once a change of names is durable.
  void sync_directory(const std::string& /*path*/) override {}

  // Arrow would copy and delete on an object store, and on HDFS remove `to` before it renames.
  void rename(const std::string& from, const std::string& to) override {
    if (is_object_store())
      throw StorageError(formatted("cannot rename the object {}", quote(from)));
    if (!stat(from)) throw NotFoundError(formatted("cannot rename {}: it is gone", quote(from)));
    if (stat(to)) {
      throw StorageError(
          formatted("cannot replace {} atomically on this file system, so it stays as it is. Save "
                    "to a new path, as a Manager does",
                    quote(to)));
    }
    check(files().Move(inner(from), inner(to)), "rename", from);
  }

  void remove(const std::string& path) override {
    const arrow::Status status = files().DeleteFile(inner(path));
    if (!status.ok() && !is_missing(status) && (is_object_store() || stat(path))) {
      check(status, "remove", path);
    }
  }

  // Removing an object makes Arrow put a marker for its directory, which would be listed for ever.
  // Arrow can remove a directory only with its contents, so this looks first.
  void remove_directory(const std::string& path) override {
    if (inner(path) == store_.bucket) return;
    if (const auto info = stat(path); !info || !info->is_directory || !list(path).empty()) return;
    const arrow::Status status = files().DeleteDir(inner(path));
    if (!is_missing(status)) check(status, "remove", path);
  }

  void check(const arrow::Status& status, std::string_view action, const std::string& path) {
    if (status.ok()) return;
    const bool missing = is_missing(status);
    if (missing || mentions(status, {"NO_SUCH_BUCKET"})) check_bucket();
    std::string_view message = status.message();
    if (message.ends_with('.')) message.remove_suffix(1);
    throw_error(missing ? ErrorKind::kNotFound : ErrorKind::kStorage,
                formatted("cannot {} {}: {}{}", action, quote(path), message, advice_for(status)));
  }

  template <typename T>
  T checked(arrow::Result<T> result, std::string_view action, const std::string& path) {
    check(result.status(), action, path);
    return std::move(result).ValueUnsafe();
  }

  void abandon(Stream stream) {
    if (!is_object_store()) return;  // Closing leaves a part of the file, as on a disk.
    if (!store_.can_abort) {
      keep_for_ever(std::move(stream));
    } else if (!stream->Abort().ok()) {
      const std::scoped_lock lock(mutex_);
      stranded_.push_back(std::move(stream));
    }
  }

  // A second try at the uploads that were abandoned while the store was out of reach.
  void abort_stranded() {
    std::unique_lock lock(mutex_);
    std::vector<Stream> streams = std::exchange(stranded_, {});
    lock.unlock();
    for (Stream& stream : streams) {
      if (!stream->Abort().ok()) keep_for_ever(std::move(stream));
    }
  }

 private:
  arrow::fs::FileSystem& files() const { return *store_.files; }
  bool is_object_store() const { return !store_.bucket.empty(); }

  std::string inner(const std::string& path) const {
    return path.size() > store_.prefix.size() ? path.substr(store_.prefix.size()) : "/";
  }

  std::string advice_for(const arrow::Status& status) const {
    if (mentions(status, {"ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH",
                          "ExpiredToken", "PERMISSION_DENIED", "UNAUTHENTICATED"})) {
      return ". " + store_.if_denied;
    }
    return mentions(status, {"NETWORK_CONNECTION", "UNAVAILABLE"}) ? ". " + store_.if_unreachable
                                                                   : "";
  }

  // To Arrow a missing bucket is an empty one, so a typing error would start a run afresh. Only a
  // plain "no" counts: credentials that are good for a prefix may not ask about the bucket.
  void check_bucket() {
    if (!is_object_store() || bucket_checked_) return;
    const auto info = files().GetFileInfo(store_.bucket);
    if (info.ok() && info->type() == arrow::fs::FileType::NotFound) {
      throw StorageError(
          formatted("the bucket {} does not exist. Check its name and the endpoint, or create it",
                    quote(store_.prefix + store_.bucket)));
    }
    bucket_checked_ = true;
  }

  ArrowStore store_;
  std::atomic<bool> bucket_checked_ = false;
  std::mutex mutex_;
  std::vector<Stream> stranded_;
};

class ArrowReadableFile final : public ReadableFile {
 public:
  ArrowReadableFile(std::shared_ptr<ArrowFileSystem> owner, std::string path,
                    std::shared_ptr<arrow::io::RandomAccessFile> file)
      : owner_(std::move(owner)),
        path_(std::move(path)),
        file_(std::move(file)),
        size_(owner_->checked(file_->GetSize(), "open", path_)) {}

  uint64_t size() const override { return size_; }

  // One request, however many parts there are.
  uint64_t read(uint64_t offset, std::span<const MutableBytes> parts) const override {
    uint64_t wanted = 0;
    bool adjoin = true;
    for (const MutableBytes part : parts) {
      adjoin = adjoin && part.data() == parts[0].data() + wanted;
      wanted += part.size();
    }
    wanted = std::min(wanted, size_ - std::min(offset, size_));
    if (wanted == 0) return 0;
    if (adjoin) return fetch(offset, {parts[0].data(), wanted});

    const auto buffer = std::make_unique_for_overwrite<std::byte[]>(wanted);
    const uint64_t fetched = fetch(offset, {buffer.get(), wanted});
    Bytes rest(buffer.get(), fetched);
    for (const MutableBytes part : parts) {
      const size_t count = std::min(part.size(), rest.size());
      std::copy_n(rest.data(), count, part.data());
      rest = rest.subspan(count);
    }
    return fetched;
  }

 private:
  // Arrow hides the cause of two failures. On S3, an error response goes into the read's buffer,
  // and is lost without a retry if it does not fit. On GCS, a read that fails to start reports a
  // closed file. Opening the file again throws the real error, or waits out a passing one.
  uint64_t fetch(uint64_t offset, MutableBytes into) const {
    constexpr int kAttempts = 5;
    for (int attempt = 1;; ++attempt) {
      auto count = file_->ReadAt(static_cast<int64_t>(offset), static_cast<int64_t>(into.size()),
                                 into.data());
      if (attempt == kAttempts || !mentions(count.status(), {"Failed to flush response stream",
                                                             "closed file", "closed stream"})) {
        return owner_->checked(std::move(count), "read", path_);
      }
      owner_->open(path_);
    }
  }

  std::shared_ptr<ArrowFileSystem> owner_;
  std::string path_;
  std::shared_ptr<arrow::io::RandomAccessFile> file_;
  uint64_t size_;
};

class ArrowWritableFile final : public WritableFile {
 public:
  ArrowWritableFile(std::shared_ptr<ArrowFileSystem> owner, std::string path, Stream stream)
      : owner_(std::move(owner)), path_(std::move(path)), stream_(std::move(stream)) {}
  ArrowWritableFile(const ArrowWritableFile&) = delete;
  ArrowWritableFile& operator=(const ArrowWritableFile&) = delete;
  ~ArrowWritableFile() override {
    if (!stream_->closed()) owner_->abandon(std::move(stream_));
  }

  void append(std::span<const Bytes> parts) override {
    for (const Bytes part : parts) {
      if (part.empty()) continue;
      owner_->check(stream_->Write(part.data(), static_cast<int64_t>(part.size())), "write", path_);
    }
  }

  void finish() override {
    owner_->check(stream_->Close(), "write", path_);
    owner_->abort_stranded();
  }

 private:
  std::shared_ptr<ArrowFileSystem> owner_;
  std::string path_;
  Stream stream_;
};

std::unique_ptr<ReadableFile> ArrowFileSystem::open(const std::string& path) {
  return std::make_unique<ArrowReadableFile>(
      shared_from_this(), path, checked(files().OpenInputFile(inner(path)), "open", path));
}

std::unique_ptr<WritableFile> ArrowFileSystem::write(const std::string& path, WriteMode mode) {
  const bool existing = mode == WriteMode::kExisting;
  if (existing && !stat(path)) {
    throw NotFoundError(formatted("cannot write {}: it is gone", quote(path)));
  }
  if (!existing && !is_object_store() && stat(path)) {
    throw StorageError(formatted("cannot write {}: it exists", quote(path)));
  }
  // On HDFS, appending cannot bring back a file that a rival has removed meanwhile.
  auto stream = existing && !is_object_store() ? files().OpenAppendStream(inner(path))
                                               : files().OpenOutputStream(inner(path));
  return std::make_unique<ArrowWritableFile>(shared_from_this(), path,
                                             checked(std::move(stream), "write", path));
}

}  // namespace

std::shared_ptr<FileSystem> make_arrow_file_system(ArrowStore store) {
  return std::make_shared<ArrowFileSystem>(std::move(store));
}

}  // namespace torchcairn
