// A run whose steps another library names, and some of which it may have written itself.
#pragma once

#include "run/history.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Keeps nothing but its arguments, and is thread-safe. A series has one writer.
class Series {
 public:
  Series(Location directory, Naming naming)
      : directory_(std::move(directory)), naming_(std::move(naming)) {}

  const Naming& naming() const { return naming_; }
  // Oldest first, with the unfinished ones. Throws as History::scan() does.
  std::vector<Step> entries() const;

  // The path of the newest that is foreign, or that is committed and verifies. Nothing if none was
  // ever finished, and CorruptionError if all are damaged. The ranks of `options.group` call it
  // together, and share the reading.
  std::optional<std::string> latest(const RestoreOptions& options) const;

  // Keeps `keep` finished checkpoints, among them always `newest`, the last finite one and those
  // named in `spare`. The first to go are those beyond `newest`, which an earlier run has left, and
  // then the oldest. It also clears away crashed saves. Throws InvalidArgumentError unless `newest`
  // is committed.
  void prune(const std::string& newest, std::optional<int64_t> keep,
             std::vector<std::string> spare) const;

 private:
  Location directory_;
  Naming naming_;
};

// As remove_checkpoint(), for a path that the user has named. Throws InvalidArgumentError for a
// step that others rest on, and without `everything` for a manager's run.
void remove_named(const Location& path, bool everything);

// The highest number among the checkpoints named "<prefix>-<number>".
std::optional<int64_t> latest_number(const std::string& prefix);

}  // namespace torchcairn
