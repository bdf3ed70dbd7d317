#pragma once

#include "base/call_lock.h"
#include "restore/restore.h"

namespace torchcairn {

// The status of a restore that can still change: by what modules with load hooks make of their
// part, and by children that are attached later. It keeps the checkpoint open while keys are
// pending. Thread-safe, and only finish() and attach() wait for anything.
class RestoreOutcome {
 public:
  RestoreOutcome(Status status, std::shared_ptr<Source> source, RestoreRequest request);

  // Calls `look` with the status, which stays as it is meanwhile.
  auto with_status(const auto& look) const {
    const std::scoped_lock lock(status_lock_);
    return look(status_);
  }

  // Judges a tensor that a module's load hooks have produced, by the rules of matching.
  bool admit(const std::string& key, const TensorSpec& saved, const TensorSpec& live,
             bool differs_from_tie);
  void refuse(const std::string& key, std::string reason);
  // Takes the keys that a module's own loading has found on one side only.
  void note_unmatched(const std::vector<std::string>& missing,
                      const std::vector<std::string>& unused);
  // Call when results have been applied, or have met with `failure`. The first call shares the
  // outcome with the other ranks. A strict restore throws MismatchError for what the methods
  // above have found.
  void finish(const std::exception_ptr& failure);

  // Restores what is pending under `key` into a new child. Nothing if there is no such thing.
  std::optional<Restored> attach(const std::string& key, const LiveState& live);
  void drop_pending();

 private:
  void amend_status();

  const RestoreRequest request_;
  CallLock reading_{"the status"};  // A source is for one thread at a time.
  std::atomic<bool> is_finished_ = false;

  mutable CallLock status_lock_{"the status"};
  Status status_;
  Status from_hooks_;
  std::shared_ptr<Source> source_;
  std::shared_ptr<Source> to_check_;  // For the request's check, of what load hooks have found.
};

}  // namespace torchcairn
