#include "storage/posix_file_system.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <system_error>
#include <utility>

#include "base/limits.h"
#include "base/text.h"
#include "storage/direct_reading.h"
#include "storage/hidden_names.h"
#include "storage/posix_permissions.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::string_view advice_for(int error) {
  switch (error) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return ". Free some space or use another disk";
    case EROFS:
    case EACCES:
    case EPERM:
      return ". Check the permissions or use another path";
    case EMFILE:
      return ". Raise the limit with 'ulimit -n'";
    default:
      return "";
  }
}

[[noreturn]] void fail(std::string_view action, const std::string& path) {
  const int error = errno;
  throw_error(error == ENOENT ? ErrorKind::kNotFound : ErrorKind::kStorage,
              formatted("cannot {} {}: {}{}", action, quote(path),
                        std::generic_category().message(error), advice_for(error)));
}

auto retry_interrupted(const auto& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

class Descriptor {
 public:
  Descriptor(std::string path, int flags, std::string_view action, mode_t mode = 0)
      : path_(std::move(path)) {
    number_ = retry_interrupted([&] { return ::open(path_.c_str(), flags | O_CLOEXEC, mode); });
    // A file server on this host holds a lease, and gives it up for those who wait.
    if (number_ < 0 && errno == EWOULDBLOCK) {
      number_ = retry_interrupted(
          [&] { return ::open(path_.c_str(), (flags & ~O_NONBLOCK) | O_CLOEXEC, mode); });
    }
    if (number_ < 0) fail(action, path_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int number() const { return number_; }
  const std::string& path() const { return path_; }

  // Checks the result, because NFS may report a failed write only on close.
  void close() {
    if (::close(std::exchange(number_, -1)) != 0 && errno != EINTR) fail("close", path_);
  }

 private:
  std::string path_;
  int number_;
};

// Calls transfer(vectors, count, bytes so far) until all parts are done or it returns zero.
template <typename Span>
uint64_t transfer_all(std::span<const Span> parts, const auto& transfer) {
  std::array<iovec, IOV_MAX> vectors;  // NOLINT(*-member-init): filled before each use.
  uint64_t total = 0;
  size_t done_in_first = 0;
  while (true) {
    for (; !parts.empty() && done_in_first >= parts[0].size(); parts = parts.subspan(1)) {
      done_in_first -= parts[0].size();
    }
    if (parts.empty()) return total;
    const size_t count = std::min(parts.size(), vectors.size());
    for (size_t i = 0; i < count; ++i) {
      const Span part = parts[i].subspan(i == 0 ? done_in_first : 0);
      vectors[i] = {const_cast<std::byte*>(part.data()), part.size()};
    }
    const size_t moved = transfer(vectors.data(), static_cast<int>(count), total);
    if (moved == 0) return total;
    total += moved;
    done_in_first += moved;
  }
}

// Reads with pread and never maps, so a file that shrinks cannot raise SIGBUS.
class PosixReadableFile final : public ReadableFile {
 public:
  // O_NONBLOCK keeps a FIFO in a checkpoint's place from hanging the open.
  explicit PosixReadableFile(const std::string& path) : file_(path, O_RDONLY | O_NONBLOCK, "open") {
    struct stat status{};
    if (fstat(file_.number(), &status) != 0) fail("open", path);
    if (!S_ISREG(status.st_mode)) throw StorageError(quote(path) + " is not a regular file");
    size_ = status.st_size;
  }

  uint64_t size() const override { return size_; }

  uint64_t read(uint64_t offset, std::span<const MutableBytes> parts) const override {
    return transfer_all(parts, [&](const iovec* vectors, int count, uint64_t done) {
      const ssize_t moved = retry_interrupted([&] {
        return preadv(file_.number(), vectors, count, static_cast<off_t>(offset + done));
      });
      // NFS's way to say that another machine removed the file.
      if (moved < 0 && errno == ESTALE) errno = ENOENT;
      if (moved < 0) fail("read", file_.path());
      return moved;
    });
  }

  std::unique_ptr<ReadableFile> past_cache(uint64_t offset, uint64_t size) const override {
    return read_directly(*this, file_.number(), offset, size);
  }

 private:
  Descriptor file_;
  uint64_t size_ = 0;
};

class PosixWritableFile final : public WritableFile {
 public:
  PosixWritableFile(const std::string& path, WriteMode mode, const Audience& audience)
      : file_(path, O_WRONLY | (mode == WriteMode::kCreate ? O_CREAT | O_EXCL : O_NOFOLLOW),
              "write", creation_mode(path, audience)) {
    if (mode == WriteMode::kCreate) open_to_group(file_.number(), audience);
  }

  void append(std::span<const Bytes> parts) override {
    size_ += transfer_all(parts, [&](const iovec* vectors, int count, uint64_t) {
      const ssize_t moved =
          retry_interrupted([&] { return writev(file_.number(), vectors, count); });
      if (moved == 0) errno = ENOSPC;
      if (moved <= 0) fail("write", file_.path());
      return moved;
    });
    start_write_back();
  }

  // A failed sync is never retried: the kernel has dropped the pages, and a second would succeed.
  void finish() override {
    if (retry_interrupted([&] { return fsync(file_.number()); }) != 0) fail("sync", file_.path());
    file_.close();
  }

 private:
  // Lets the disk work while the next bytes are hashed. Only a hint: finish() reports failures.
  void start_write_back() {
    constexpr uint64_t kStep = 2 * kMiB;
    const uint64_t end = size_ / kStep * kStep;
    if (end == written_back_) return;
    sync_file_range(file_.number(), static_cast<off_t>(written_back_),
                    static_cast<off_t>(end - written_back_), SYNC_FILE_RANGE_WRITE);
    written_back_ = end;
  }

  Descriptor file_;
  uint64_t size_ = 0;
  uint64_t written_back_ = 0;
};

class PosixFileSystem final : public FileSystem {
 public:
  explicit PosixFileSystem(CreationRules rules) : rules_(std::move(rules)) {}

  const CreationRules& rules() const { return rules_; }

  // Small enough that the bytes are still in the processor's cache when they are hashed.
  FileSystemTraits traits() const override { return {.read_size = kMiB}; }

  std::unique_ptr<ReadableFile> open(const std::string& path) override {
    return std::make_unique<PosixReadableFile>(path);
  }

  std::unique_ptr<WritableFile> write(const std::string& path, WriteMode mode) override {
    return std::make_unique<PosixWritableFile>(path, mode, rules_.audience);
  }

  std::optional<FileInfo> stat(const std::string& path) override {
    struct stat status{};
    if (lstat(path.c_str(), &status) != 0) {
      if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
      fail("look at", path);
    }
    const bool is_link = S_ISLNK(status.st_mode);
    if (struct stat target{}; is_link && ::stat(path.c_str(), &target) == 0) status = target;
    return FileInfo{path.substr(path.rfind('/') + 1), S_ISDIR(status.st_mode), is_link,
                    static_cast<uint64_t>(status.st_size),
                    static_cast<double>(status.st_mtim.tv_sec) +
                        1e-9 * static_cast<double>(status.st_mtim.tv_nsec)};
  }

  std::vector<FileInfo> list(const std::string& directory) override {
    std::vector<FileInfo> entries;
    for (const std::string& name : names(directory)) {
      if (auto info = stat(formatted("{}/{}", directory, name)))
        entries.push_back(std::move(*info));
    }
    return entries;
  }

  std::vector<std::string> names(const std::string& directory) override {
    const std::unique_ptr<DIR, int (*)(DIR*)> stream(opendir(directory.c_str()), closedir);
    if (!stream && errno == ENOENT) return {};
    if (!stream) fail("list", directory);
    std::vector<std::string> found;
    while (true) {
      errno = 0;
      const dirent* entry = readdir(stream.get());  // NOLINT(*-mt-unsafe): the stream is ours.
      if (entry == nullptr && errno != 0 && errno != ENOENT) fail("list", directory);
      if (entry == nullptr) return found;
      std::string name = entry->d_name;
      if (name != "." && name != "..") found.push_back(std::move(name));
    }
  }

  bool may_be_stale(const std::string& path) override {
    // NFS, FUSE, two kinds of SMB, 9P and BeeGFS. Lustre, GPFS and CephFS keep caches coherent.
    constexpr auto kCachingTypes = std::to_array<uint32_t>(
        {0x6969, 0x65735546, 0xFF534D42, 0xFE534D42, 0x01021997, 0x19830326});
    struct statfs status{};
    for (std::string place = path; statfs(place.c_str(), &status) != 0;) {
      const size_t slash = place.rfind('/');
      if (slash == 0 || slash == std::string::npos) return false;
      place.resize(slash);
    }
    return std::ranges::count(kCachingTypes, static_cast<uint32_t>(status.f_type)) > 0;
  }

  // No call asks for that, but every client drops the listing of a directory that it has changed.
  void forget_listing(const std::string& directory) override {
    const std::string probe = formatted("{}/{}{}", directory, kProbePrefix, random_hex(8));
    const int number = ::open(probe.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (number < 0) return;
    ::close(number);
    unlink(probe.c_str());
  }

  void make_directory(const std::string& path) override {
    const mode_t mode = path == rules_.private_directory ? 0700 : 0777;
    if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST) fail("create the directory", path);
  }

  void sync_directory(const std::string& path) override {
    const Descriptor directory(path, O_RDONLY | O_DIRECTORY, "sync");
    // Some network and FUSE file systems have no such operation, and need none.
    if (retry_interrupted([&] { return fsync(directory.number()); }) != 0 && errno != EINVAL &&
        errno != ENOTSUP) {
      fail("sync", path);
    }
  }

  void rename(const std::string& from, const std::string& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail("rename", from);
  }

  void remove(const std::string& path) override {
    if (unlink(path.c_str()) != 0 && errno != ENOENT) fail("remove", path);
  }

  void remove_directory(const std::string& path) override {
    if (rmdir(path.c_str()) != 0 && errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST &&
        errno != ENOTDIR) {
      fail("remove", path);
    }
  }

  bool link(const std::string& existing, const std::string& path) override {
    // A link has the permissions of the file that exists.
    if (rules_.audience != Audience()) {
      const Audience present = local_audience(existing);
      Audience allowed = present;
      allowed.narrow_to(rules_.audience);
      if (allowed != present) return false;
    }
    return linkat(AT_FDCWD, existing.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }

 private:
  CreationRules rules_;
};

}  // namespace

std::shared_ptr<FileSystem> posix_file_system(CreationRules rules) {
  return std::make_shared<PosixFileSystem>(std::move(rules));
}

std::shared_ptr<FileSystem> local_file_system() { return posix_file_system({}); }

const CreationRules* creation_rules_of(const FileSystem& file_system) {
  const auto* posix = dynamic_cast<const PosixFileSystem*>(&file_system);
  return posix == nullptr ? nullptr : &posix->rules();
}

}  // namespace torchcairn
