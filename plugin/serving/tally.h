// What the ranks of a follower tell each other in a round, and what they conclude.
#pragma once

#include "group/channel.h"
#include "torchcairn/value.h"

namespace torchcairn {

struct StepName {
  std::string commit;
  int64_t number = 0;
  std::string path;
};

struct Rejection {
  StepName step;
  Failure failure;
  int rank = 0;  // Where it has failed. -1 is for all together.
};

struct Ballot {
  std::optional<StepName> wish{};  // The step that the rank has read, or is reading.
  bool has_read_it = false;
  std::vector<std::string> unused{};    // That step's keys that the model has no use for.
  std::vector<Rejection> rejections{};  // Since the last round.
  std::optional<Failure> complaint{};   // For a caller who must have a step, if none is found.

  Value to_value() const;
  static Ballot of(const Value& value);
};

// All ranks' ballots as one. Its wish is the step to read next, or with `has_read_it` to switch to.
class Tally {
 public:
  void add(int rank, Ballot ballot);
  Ballot result() const;

 private:
  Ballot common_;
  std::vector<StepName> wishes_;
};

}  // namespace torchcairn
