// The signals by which a cluster announces the end of a job. They are only noted: a handler could
// run in the middle of an optimizer step.
//
// A cluster sends them to all processes of the job, and training needs its data workers until the
// next save. So a child of the watching process ignores them while that process lives, unless they
// come from that process or from its own parent, which thereby end it as usual.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "base/parallel.h"

namespace torchcairn {

// Catches the signals for as long as any of these has them; the last puts the program's own
// handler back. One that is set meanwhile becomes that, and is displaced in turn within moments.
class SignalWatch {
 public:
  explicit SignalWatch(const std::vector<int>& signals);
  ~SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;

  // One that has come since this was made, or 0.
  int fired();

 private:
  std::map<int, uint32_t> counts_before_;  // By signal.
  std::shared_ptr<Task> keeping_;
};

// For each of the signals that has come since the last call: runs the program's own handler, if it
// has one, on this thread.
void run_displaced_handlers(const std::vector<int>& signals);

// Whether a process can catch the signal, and go on as if nothing had happened.
bool is_watchable(int signal);

// A forked child has the rule above by itself. This gives it to one that was started otherwise, or
// that has since set handlers of its own.
void outlive_signals(const std::vector<int>& signals, int watching_process);

}  // namespace torchcairn
