#include "storage/remote/arrow_file_system.h"

#include <arrow/filesystem/filesystem.h>
#include <arrow/io/interfaces.h>
#include <arrow/util/io_util.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "base/limits.h"
#include "base/text.h"
#include "storage/hidden_names.h"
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

int errno_of(const arrow::Status& status) { return arrow::internal::ErrnoFromStatus(status); }

// A stream's destructor completes its upload, which would publish half a file, and Arrow cannot
// abort one on GCS. So it is never destroyed.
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

  // A request's latency equals the transfer of a megabyte or two. The threads mostly wait, so their
  // number does not depend on the cores.
  FileSystemTraits traits() const override {
    return {.is_object_store = true,
            .read_size = 16 * kMiB,
            .read_gap = kMiB,
            .concurrency = 8,
            .write_buffer = store_.write_buffer};
  }

  std::unique_ptr<ReadableFile> open(const std::string& path) override;
  std::unique_ptr<WritableFile> write(const std::string& path, WriteMode mode) override;

  // Arrow reports any failure of HDFS as "not found". Only a listing gives the cause.
  std::optional<FileInfo> stat(const std::string& path) override {
    for (bool is_second_look = false;; is_second_look = true) {
      const arrow::fs::FileInfo info = checked(files().GetFileInfo(inner(path)), "look at", path);
      if (info.type() != arrow::fs::FileType::NotFound) return info_of(info);
      if (is_bucket()) break;
      const arrow::Status listed = files().GetFileInfo(selector_for(path)).status();
      if (is_absent(listed)) break;
      if (is_second_look) check(listed, "look at", path);
    }
    check_bucket();
    return std::nullopt;
  }

  // On GCS, Arrow shows no directory that lacks a marker, so all below has to be listed.
  std::vector<FileInfo> list(const std::string& directory) override {
    std::map<std::string, FileInfo> by_name;
    for (auto& [below, info] : entries_below(directory)) {
      const size_t slash = below.find('/');
      if (slash != std::string::npos) info = {below.substr(0, slash), /*is_directory=*/true};
      if (!info.name.empty()) by_name.emplace(info.name, info);
    }
    std::vector<FileInfo> entries;
    for (auto& [name, entry] : by_name) entries.push_back(std::move(entry));
    return entries;
  }

  std::optional<std::vector<std::string>> files_below(const std::string& directory) override {
    if (!is_bucket()) return std::nullopt;
    std::vector<std::string> paths;
    for (auto& [below, info] : entries_below(directory)) {
      if (!info.is_directory) paths.push_back(std::move(below));
    }
    return paths;
  }

  void make_directory(const std::string& /*path*/) override {}
  // These stores answer only once a change of names is durable.
  void sync_directory(const std::string& /*path*/) override {}

  void rename(const std::string& from, const std::string& /*to*/) override {
    throw StorageError(formatted("cannot rename {} atomically", quote(from)));
  }

  bool copy(const std::string& existing, const std::string& path) override {
    if (!is_bucket() || !existing.starts_with(store_.prefix)) return false;
    check(files().CopyFile(inner(existing), inner(path)), "copy", existing);
    return true;
  }

  void remove(const std::string& path) override {
    const arrow::Status status = files().DeleteFile(inner(path));
    if (!status.ok() && !is_absent(status) && stat(path)) check(status, "remove", path);
  }

  // Arrow can remove a directory only with its contents, so this looks first.
  void remove_directory(const std::string& path) override {
    if (inner(path) == store_.bucket) return;
    if (const auto info = stat(path); !info || !info->is_directory || !list(path).empty()) return;
    const arrow::Status status = files().DeleteDir(inner(path));
    if (!status.ok() && stat(path)) check(status, "remove", path);
  }

  // A file of that name is gone for a moment. The receipts of a checkpoint allow for that.
  void move_into_place(const std::string& draft, const std::string& path) {
    check(files().Move(inner(draft), inner(path)), "write", path);
  }

  // `draft` is empty on GCS.
  void abandon(Stream stream, const std::string& draft) {
    if (draft.empty()) return keep_for_ever(std::move(stream));
    std::ignore = stream->Close();
    std::ignore = files().DeleteFile(inner(draft));
  }

  void check(const arrow::Status& status, std::string_view action, const std::string& path) {
    if (status.ok()) return;
    const bool missing = errno_of(status) == ENOENT;
    if (missing) check_bucket();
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

 private:
  arrow::fs::FileSystem& files() const { return *store_.files; }
  bool is_bucket() const { return !store_.bucket.empty(); }
  static bool is_absent(const arrow::Status& status) {
    return errno_of(status) == ENOENT || errno_of(status) == ENOTDIR;
  }

  std::string inner(const std::string& path) const {
    if (!is_bucket() && path.find(':', store_.prefix.size()) != std::string::npos)
      throw InvalidArgumentError(quote(path) + " has a ':' in a name, which HDFS does not allow");
    return path.size() > store_.prefix.size() ? path.substr(store_.prefix.size()) : "/";
  }

  arrow::fs::FileSelector selector_for(const std::string& directory) const {
    arrow::fs::FileSelector selector;
    selector.base_dir = inner(directory);
    selector.allow_not_found = selector.recursive = is_bucket();
    return selector;
  }

  // By their relative paths.
  std::vector<std::pair<std::string, FileInfo>> entries_below(const std::string& directory) {
    const arrow::fs::FileSelector selector = selector_for(directory);
    auto listed = files().GetFileInfo(selector);
    if (!is_bucket() && (is_absent(listed.status()) || mentions(listed.status(), {"is a file"})))
      return {};
    std::vector<std::pair<std::string, FileInfo>> entries;
    for (const auto& info : checked(std::move(listed), "list", directory)) {
      entries.emplace_back(
          is_bucket() ? info.path().substr(selector.base_dir.size() + 1) : info.base_name(),
          info_of(info));
    }
    if (entries.empty()) check_bucket();
    return entries;
  }

  std::string advice_for(const arrow::Status& status) const {
    constexpr int kJavaException = 255;
    if (errno_of(status) == EACCES || mentions(status, {"PERMISSION_DENIED", "UNAUTHENTICATED"}))
      return ". " + store_.if_denied;
    return errno_of(status) == kJavaException || mentions(status, {"UNAVAILABLE"})
               ? ". " + store_.if_unreachable
               : "";
  }

  // To Arrow a missing bucket is an empty one, so a typing error would start a run afresh. Only a
  // plain "no" counts: credentials that are good for a prefix may not ask about the bucket.
  void check_bucket() {
    if (!is_bucket() || bucket_checked_) return;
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
  // On GCS, a read that fails to start reports a closed file. Opening the file again throws the
  // real error, or waits out a passing one.
  uint64_t fetch(uint64_t offset, MutableBytes into) const {
    constexpr int kAttempts = 5;
    for (int attempt = 1;; ++attempt) {
      auto count = file_->ReadAt(static_cast<int64_t>(offset), static_cast<int64_t>(into.size()),
                                 into.data());
      if (attempt == kAttempts || !mentions(count.status(), {"closed file", "closed stream"})) {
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
  ArrowWritableFile(std::shared_ptr<ArrowFileSystem> owner, std::string path, std::string draft,
                    Stream stream)
      : owner_(std::move(owner)),
        path_(std::move(path)),
        draft_(std::move(draft)),
        stream_(std::move(stream)) {}
  ArrowWritableFile(const ArrowWritableFile&) = delete;
  ArrowWritableFile& operator=(const ArrowWritableFile&) = delete;
  ~ArrowWritableFile() override {
    if (stream_) owner_->abandon(std::move(stream_), draft_);
  }

  void append(std::span<const Bytes> parts) override {
    for (const Bytes part : parts) {
      if (part.empty()) continue;
      owner_->check(stream_->Write(part.data(), static_cast<int64_t>(part.size())), "write", path_);
    }
  }

  void finish() override {
    owner_->check(stream_->Close(), "write", path_);
    if (!draft_.empty()) owner_->move_into_place(draft_, path_);
    stream_.reset();
  }

 private:
  std::shared_ptr<ArrowFileSystem> owner_;
  std::string path_;
  std::string draft_;
  Stream stream_;
};

std::unique_ptr<ReadableFile> ArrowFileSystem::open(const std::string& path) {
  // Hadoop prints a stack trace for a file that is not there.
  if (!is_bucket() && !stat(path)) throw NotFoundError("there is no " + quote(path));
  return std::make_unique<ArrowReadableFile>(
      shared_from_this(), path, checked(files().OpenInputFile(inner(path)), "open", path));
}

std::unique_ptr<WritableFile> ArrowFileSystem::write(const std::string& path, WriteMode mode) {
  if (mode == WriteMode::kExisting && !stat(path))
    throw NotFoundError(formatted("cannot write {}: it is gone", quote(path)));
  std::string draft;
  if (!is_bucket()) {
    draft = formatted("{}.{}{}", path, random_hex(8), kUnfinishedSuffix);
    check(files().CreateDir(inner(path.substr(0, path.rfind('/')))), "write", path);
  }
  Stream stream =
      checked(files().OpenOutputStream(inner(is_bucket() ? path : draft)), "write", path);
  return std::make_unique<ArrowWritableFile>(shared_from_this(), path, draft, std::move(stream));
}

}  // namespace

std::shared_ptr<FileSystem> make_arrow_file_system(ArrowStore store) {
  return std::make_shared<ArrowFileSystem>(std::move(store));
}

}  // namespace torchcairn
