// The POSIX driver on a real disk, with each of its system calls failing or coming up short.
#include <fcntl.h>
#include <sys/uio.h>

#include <set>

#include "base/text.h"
#include "core/host_state.h"

namespace torchcairn::test {
namespace {

// While one lives, it is asked before each call. It returns an errno to fail the call, or zero.
class Saboteur {
 public:
  using Decide = std::function<int(std::string_view call, const std::string& path)>;

  explicit Saboteur(Decide decide, size_t longest_transfer = SIZE_MAX)
      : decide_(std::move(decide)), longest_transfer_(longest_transfer) {
    current = this;
  }
  Saboteur(const Saboteur&) = delete;
  Saboteur& operator=(const Saboteur&) = delete;
  ~Saboteur() { current = nullptr; }

  static bool fails(std::string_view call, const std::string& path) {
    if (current == nullptr) return false;
    const int error = current->decide_(call, path);
    if (error != 0) errno = error;
    return error != 0;
  }
  static bool fails(std::string_view call, int descriptor) {
    std::error_code ignored;
    return current != nullptr &&
           fails(call,
                 std::filesystem::read_symlink(formatted("/proc/self/fd/{}", descriptor), ignored));
  }

  // Cuts a transfer short, wherever in its parts that falls.
  static std::vector<iovec> shortened(const iovec* parts, int count) {
    std::vector<iovec> kept(parts, parts + count);
    size_t left = current == nullptr ? SIZE_MAX : current->longest_transfer_;
    for (iovec& part : kept) left -= part.iov_len = std::min(part.iov_len, left);
    return kept;
  }

 private:
  static inline Saboteur* current = nullptr;
  Decide decide_;
  size_t longest_transfer_;
};

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names.
extern "C" {
decltype(open) __real_open;
decltype(close) __real_close;
decltype(preadv) __real_preadv;
decltype(writev) __real_writev;
decltype(fsync) __real_fsync;
decltype(rename) __real_rename;
decltype(unlink) __real_unlink;
int __real_mkdir(const char* path, mode_t mode);

int __wrap_open(const char* path, int flags, mode_t mode) {
  return Saboteur::fails("open", path) ? -1 : __real_open(path, flags, mode);
}
int __wrap_close(int descriptor) {
  const bool fails = Saboteur::fails("close", descriptor);
  return __real_close(descriptor) != 0 || fails ? -1 : 0;  // Linux frees it even then.
}
ssize_t __wrap_preadv(int descriptor, const iovec* parts, int count, off_t offset) {
  if (Saboteur::fails("read", descriptor)) return -1;
  return __real_preadv(descriptor, Saboteur::shortened(parts, count).data(), count, offset);
}
ssize_t __wrap_writev(int descriptor, const iovec* parts, int count) {
  if (Saboteur::fails("write", descriptor)) return -1;
  return __real_writev(descriptor, Saboteur::shortened(parts, count).data(), count);
}
int __wrap_fsync(int descriptor) {
  return Saboteur::fails("fsync", descriptor) ? -1 : __real_fsync(descriptor);
}
int __wrap_rename(const char* from, const char* to) {
  return Saboteur::fails("rename", from) ? -1 : __real_rename(from, to);
}
int __wrap_unlink(const char* path) {
  return Saboteur::fails("unlink", path) ? -1 : __real_unlink(path);
}
int __wrap_mkdir(const char* path, mode_t mode) {
  return Saboteur::fails("mkdir", path) ? -1 : __real_mkdir(path, mode);
}
}
// NOLINTEND(bugprone-reserved-identifier)

class SystemCalls : public ::testing::Test {
 protected:
  SystemCalls() {
    set_log_callback([](auto, auto&) {});
  }
  ~SystemCalls() override { set_log_callback(nullptr); }

  void save(int32_t number) const {
    numbered_state(number)->save(path_, {.assets = {{"notes", Asset::bytes("hello")}}});
  }

  static size_t open_descriptors() {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  }

  TempDirectory directory_;
  std::string path_ = directory_ / "checkpoint";
};

// The other rename of a save makes its marker.
bool is_commit(std::string_view call, const std::string& path) {
  return call == "rename" && path.ends_with(".pending");
}

TEST_F(SystemCalls, EachFailureOfASaveIsRaisedOrHarmless) {
  const size_t descriptors = open_descriptors();
  for (const int error : {ENOSPC, EIO}) {
    std::set<std::string> fatal;
    for (int victim = 0, calls = 1; victim < calls; ++victim) {
      save(1);
      calls = 0;
      std::string hit;
      bool is_vital = false;
      bool committed = false;
      std::string complaint;
      try {
        const Saboteur saboteur([&](std::string_view call, const std::string& path) {
          const bool is_new_file = !committed && std::filesystem::is_regular_file(path) &&
                                   !path.ends_with("manifest.pb") &&
                                   (call == "write" || std::filesystem::file_size(path) > 0);
          committed |= is_commit(call, path);
          if (calls++ != victim) return 0;
          hit = call;
          is_vital = is_new_file;
          return error;
        });
        save(2);
      } catch (const StorageError& failure) {
        complaint = failure.what();
        fatal.insert(hit);
        ++calls;
      }
      SCOPED_TRACE(formatted("call {}, {}: {}", victim, hit, complaint));
      const int32_t number = number_at(path_);
      if (complaint.empty()) {
        EXPECT_FALSE(is_vital) << "a new file may have lost bytes";
        EXPECT_EQ(number, 2);
        continue;
      }
      EXPECT_THAT(complaint, ::testing::HasSubstr(std::generic_category().message(error)));
      EXPECT_THAT(complaint, ::testing::HasSubstr(path_));
      EXPECT_TRUE(number == 1 || (committed && number == 2));
      if (number == 1) {
        EXPECT_EQ(Location::resolve(path_).list().size(), 3) << "partial files are gone";
      }
    }
    EXPECT_THAT(fatal,
                ::testing::IsSupersetOf({"open", "write", "fsync", "close", "rename", "mkdir"}));
  }
  EXPECT_EQ(open_descriptors(), descriptors);
}

TEST_F(SystemCalls, AllThatASaveWritesIsSyncedBeforeTheRenameAndThatAfterIt) {
  std::set<std::string> unsynced;
  int renames = 0;
  const Saboteur watcher([&](std::string_view call, const std::filesystem::path& path) {
    if (call == "fsync") unsynced.erase(path);
    if (is_commit(call, path)) {
      ++renames;
      EXPECT_THAT(unsynced, ::testing::IsEmpty());
    }
    if (call == "write") unsynced.insert(path);
    if (call == "write" || call == "mkdir" || call == "rename") unsynced.insert(path.parent_path());
    return 0;
  });
  path_ = std::filesystem::canonical(directory_.path()) / "new/parent/checkpoint";
  save(1);
  EXPECT_THAT(unsynced, ::testing::IsEmpty());
  EXPECT_EQ(renames, 1);
}

TEST_F(SystemCalls, EachFailedReadIsAStorageErrorAndNotDamage) {
  save(1);
  for (int victim = 0, reads = 1; victim < reads; ++victim) {
    reads = 0;
    const Saboteur saboteur([&](std::string_view call, const auto&) {
      return (call == "read" || call == "open") && reads++ == victim ? EIO : 0;
    });
    try {
      verify_checkpoint(opener_for(path_), {});
      EXPECT_EQ(reads, victim) << "a failure went unnoticed";
      EXPECT_GT(reads, 6);
    } catch (const StorageError&) {
      reads = victim + 2;
    }
  }
}

TEST_F(SystemCalls, ShortAndInterruptedTransfersAreContinued) {
  for (const size_t longest : {1, 3, 7, 25, 100}) {
    int calls = 0;
    const Saboteur saboteur(
        [&](std::string_view call, const auto&) {
          const bool may_block =
              call == "read" || call == "write" || call == "fsync" || call == "open";
          return may_block && calls++ % 3 == 0 ? EINTR : 0;
        },
        longest);
    save(static_cast<int32_t>(longest));
    EXPECT_EQ(number_at(path_), longest);
    EXPECT_GT(calls, 500 / longest);
  }
}

}  // namespace
}  // namespace torchcairn::test
