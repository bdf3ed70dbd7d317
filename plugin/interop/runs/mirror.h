// Keeps the copy of a run on the same line as its original.
#pragma once

#include "run/history.h"

namespace torchcairn {

// Whether the checkpoint was copied from the one at that path.
bool is_copy_from(const Summary& checkpoint, const Location& original);

// Whether `step` was committed in the place of `earlier`, or before that, after a rollback.
bool supersedes(const Summary& step, const Summary& earlier);

// A run, and the place that some of its steps are to be copied to.
class Mirror {
 public:
  // Throws AlreadyExistsError if `copy` holds another run, or has gone its own way.
  Mirror(Location run, History history, const std::set<std::string>& names, Location copy);

  // Whether the copy has steps of this run already.
  bool has_begun() const { return found_.latest() != nullptr; }
  // Before the steps are copied: has the copy record which ones a rollback has left behind.
  void follow_rollbacks() const;

 private:
  void check_is_same_run() const;
  bool is_abandoned(const Step& own) const;

  Location run_;
  History original_;
  std::vector<Step> steps_;
  Location copy_;
  History found_;
};

}  // namespace torchcairn
