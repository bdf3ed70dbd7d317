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

// Which checkpoints a follower would rather serve than the one that it has: those that a new
// follower would try first.
struct Candidate {
  Location location;
  Step entry;  // With a failure if it is not to be served.
};

// For one thread at a time.
class Candidates {
 public:
  // With `takes_foreign`, what other programs have written will do too.
  Candidates(Location run, bool wants_best, bool takes_foreign)
      : run_(std::move(run)), wants_best_(wants_best), takes_foreign_(takes_foreign) {}

  // The most wanted first. Throws if the run cannot be listed.
  std::vector<Candidate> find(const std::optional<Step>& served);
  // Throws NotFoundError too.
  Candidate find_step(int64_t number);

 private:
  void look();
  void look_if_changed();
  std::vector<const Step*> in_order() const;
  std::vector<Candidate> before(const std::optional<Step>& served) const;
  Candidate judged(Location location, Step step) const;

  Location run_;
  bool wants_best_;
  bool takes_foreign_;
  History history_;
  std::optional<Step> only_;  // If the path is one checkpoint, and no run.
  RunWatch watch_;
  bool has_looked_ = false;
};

}  // namespace torchcairn
