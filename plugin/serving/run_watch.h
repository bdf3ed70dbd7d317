#pragma once

#include "run/history.h"

namespace torchcairn {

// Tells in a request or two whether a run on an object store may have changed. Every commit,
// deletion and rollback there changes the names of some files.
class RunWatch {
 public:
  // Since the call before the last accept(). `history` is the last look at the run.
  bool has_changed(const Location& run, const History& history);
  // The run has been looked at since has_changed() was asked.
  void accept() { accepted_ = seen_; }

 private:
  std::vector<std::string> telling_names(const Location& run, const History& history);

  std::vector<std::string> seen_;
  std::optional<std::vector<std::string>> accepted_;
  bool has_many_files_ = false;
};

}  // namespace torchcairn
