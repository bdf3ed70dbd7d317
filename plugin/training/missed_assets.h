// The assets of a call that was not due are read when its step is saved, and may be gone by then.
// That must not cost the step, so it is saved without them, and only then is the program told.
#pragma once

#include <mutex>

#include "torchcairn/options.h"

namespace torchcairn {

class MissedAssets {
 public:
  // All ranks note each call that leaves a new step unsaved.
  void note_postponed(int64_t step) { postponed_step_ = step; }
  bool is_postponed(int64_t step) const { return postponed_step_ == step; }
  void begin_save() { reasons_.clear(); }
  void add(std::string reason) { reasons_.push_back(std::move(reason)); }

  // Once a postponed step's assets are written: whether anything was left out. It is collective.
  bool agree(int64_t step, const SaveOptions& options);
  // Once that step is committed.
  void confirm();
  // Throws InvalidArgumentError for what has been confirmed, once. It is thread-safe.
  void raise();

 private:
  std::optional<int64_t> postponed_step_;
  std::vector<std::string> reasons_;
  std::string agreed_;
  std::mutex mutex_;
  std::string confirmed_;
};

}  // namespace torchcairn
