#include "storage/space.h"

#include <sys/stat.h>

#include <mutex>
#include <set>

#include "base/parallel.h"
#include "storage/privacy.h"

namespace torchcairn {
namespace {

class SpaceCounter {
 public:
  void add(const Location& place, const FileInfo& info) {
    if (info.is_link) return;
    if (info.is_directory) {
      for (const FileInfo& entry : place.list()) add(place / entry.name, entry);
      return;
    }
    struct stat status{};
    const bool is_shared =
        has_permissions(place) && ::stat(place.path().c_str(), &status) == 0 && status.st_nlink > 1;
    const std::scoped_lock lock(mutex_);
    if (!is_shared || seen_.emplace(status.st_dev, status.st_ino).second) bytes_ += info.size;
  }

  uint64_t bytes() const { return bytes_; }

 private:
  std::mutex mutex_;
  std::set<std::pair<dev_t, ino_t>> seen_;
  uint64_t bytes_ = 0;
};

}  // namespace

uint64_t space_taken(const Location& directory, std::span<const std::string> names) {
  const std::set<std::string> wanted(names.begin(), names.end());
  std::vector<FileInfo> entries = directory.list();
  std::erase_if(entries, [&](const FileInfo& entry) { return !wanted.contains(entry.name); });
  SpaceCounter counter;
  parallel_for(entries.size(), directory.requests_at_once(),
               [&](size_t i, size_t) { counter.add(directory / entries[i].name, entries[i]); });
  return counter.bytes();
}

}  // namespace torchcairn
