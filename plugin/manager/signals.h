// The signals by which a cluster announces the end of a job. They are only noted: a handler could
// run in the middle of an optimizer step.
//
// A cluster sends them to all processes of the job, and training needs its data workers until the
// next save. So a child of the watching process ignores them while that process lives, unless they
// come from that process or from its own parent, which thereby end it as usual.
#pragma once

#include <cstdint>
#include <vector>

namespace torchcairn {

// Catches the signals for as long as any of these has them; the last puts the old handler back.
class SignalWatch {
 public:
  explicit SignalWatch(std::vector<int> signals);
  ~SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;

  // Whether one has come since this was made. Warns, once, if another handler has taken over.
  bool fired();

 private:
  uint64_t count() const;

  std::vector<int> signals_;
  uint64_t count_before_;
  bool has_warned_ = false;
};

// Whether a process can catch the signal, and go on as if nothing had happened.
bool is_watchable(int signal);

// A forked child has the rule above by itself. This gives it to one that was started otherwise, or
// that has since set handlers of its own.
void outlive_signals(const std::vector<int>& signals, int watching_process);

}  // namespace torchcairn
