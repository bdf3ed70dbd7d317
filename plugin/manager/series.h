// Checkpoints side by side that another library names, some of which it may have written itself.
#pragma once

#include "format/summary.h"
#include "storage/location.h"
#include "torchcairn/options.h"

namespace torchcairn {

enum class Standing : uint8_t {
  kAbsent,
  kUnfinished,  // Under way, interrupted or half removed.
  kForeign,     // Another program's checkpoint.
  kCommitted,   // It has a manifest, which may be damaged.
};

std::string_view standing_name(Standing standing);

// `marker` is the file that the other program writes last. Without one, any file will do.
Standing standing_of(const Location& path, const std::string& marker);

// Removes the manifest first, so that a crash leaves nothing that passes for a checkpoint. Of a
// link it removes only the link. What torchcairn did not write stays, unless `everything` is set.
void remove_checkpoint(const Location& path, bool everything);

struct SeriesNames {
  // With a prefix, a name is that, a number and the suffix, and the number gives the order. Without
  // one, any name with the suffix counts, by time, and links do not.
  std::optional<std::string> prefix{};
  std::string suffix{};
  std::string marker{};
};

struct SeriesEntry {
  std::string name;
  std::optional<int64_t> number{};
  Standing standing = Standing::kAbsent;
  double time = 0;
  std::optional<Summary> summary{};  // If it has a manifest that is not damaged.
};

// It keeps nothing but its arguments, and is thread-safe. A series has one writer.
class Series {
 public:
  Series(Location directory, SeriesNames names)
      : directory_(std::move(directory)), names_(std::move(names)) {}
  // By the names of the directory's committed checkpoints. Nothing if it has none.
  static std::optional<Series> guess(const Location& directory);

  // Whether its names tell its checkpoints from whatever else is in the directory.
  bool is_selective() const { return names_.prefix || !names_.suffix.empty(); }

  // Oldest first. Throws if a manifest cannot be read for another reason than damage.
  std::vector<SeriesEntry> entries() const;

  // The path of the newest that is foreign, or that is committed and verifies, with a warning for
  // each that it passes over. Nothing if none was ever finished, and CorruptionError if all are
  // damaged. The ranks of `options.group` call it together, and share the reading.
  std::optional<std::string> latest(const RestoreOptions& options) const;

  // Keeps `keep` finished checkpoints, among them always `newest` and those named in `spare`. The
  // first to go are those beyond `newest`, which an earlier run has left, and then the oldest. It
  // also clears away crashed saves. Throws InvalidArgumentError unless `newest` is committed.
  void prune(const std::string& newest, std::optional<int64_t> keep,
             const std::vector<std::string>& spare) const;

 private:
  Location directory_;
  SeriesNames names_;
};

}  // namespace torchcairn
