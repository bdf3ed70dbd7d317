#include "storage/stale_caches.h"

#include "base/parallel.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// NFS keeps a directory's attributes for up to 60 s by default.
constexpr double kLongestCaching = 65;

// Returns false, at once, if any cache has had the time to expire.
bool pause_for_caches(const Stopwatch& waited) {
  if (waited.seconds() >= kLongestCaching) return false;
  note_progress();
  sleep_unless_cancelled(std::clamp(waited.seconds(), 0.001, 0.25));
  return true;
}

bool seems_present(const Location& file) {
  if (const std::optional<FileInfo> info = file.stat()) return !info->is_link;
  return std::ranges::count(file.fs().names(file.directory().path()), file.name()) > 0;
}

}  // namespace

bool refresh_listing(const Location& directory) {
  if (!directory.fs().may_be_stale(directory.path())) return false;
  directory.fs().forget_listing(directory.path());
  return true;
}

std::unique_ptr<ReadableFile> open_when_visible(const Location& file) {
  for (const Stopwatch waited;;) {
    try {
      return file.open();
    } catch (const NotFoundError&) {
      if (!file.fs().may_be_stale(file.path()) || !seems_present(file)) throw;
    }
    if (!pause_for_caches(waited)) {
      throw StorageError(
          formatted("{} is listed, but has not opened for {} s. Shorten the time for which its "
                    "mount caches names, or mount it again",
                    file.quoted(), kLongestCaching));
    }
  }
}

bool await_forgetting(const Location& directory) {
  const Location parent = directory.directory();
  if (!refresh_listing(parent) ||
      std::ranges::count(parent.fs().names(parent.path()), directory.name()) > 0)
    return false;
  for (const Stopwatch waited; directory.stat() && pause_for_caches(waited);) continue;
  return true;
}

void await_visible(const Location& file) {
  if (!file.fs().may_be_stale(file.path())) return;
  for (const Stopwatch waited; !file.stat();) {
    if (!pause_for_caches(waited)) return;
  }
}

}  // namespace torchcairn
