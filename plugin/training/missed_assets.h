// The assets of a step's earlier call are read when the step is saved, and may be gone by then.
// That must not cost the step, so it is saved without them, and only then is the program told.
#pragma once

#include <mutex>

#include "run/naming.h"
#include "torchcairn/options.h"

namespace torchcairn {

class MissedAssets {
 public:
  // All ranks note each call that leaves its step to a later call.
  void note_postponed(const Position& position) { postponed_ = position; }
  bool is_postponed(const Position& position) const { return postponed_ == position; }
  void begin_save() { reasons_.clear(); }
  void add(std::string reason) { reasons_.push_back(std::move(reason)); }

  // Once a postponed step's assets are written: the message for what was left out, if anything was.
  // It is collective.
  std::optional<std::string> agree(int64_t step, const SaveOptions& options) const;
  // Once that step is committed.
  void confirm(std::string message);
  // Throws InvalidArgumentError for what has been confirmed, once. It is thread-safe.
  void raise();

 private:
  std::optional<Position> postponed_;
  std::vector<std::string> reasons_;
  std::mutex mutex_;
  std::string confirmed_;
};

}  // namespace torchcairn
