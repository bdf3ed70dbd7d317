// Which of a run's steps rest on which.
#pragma once

#include <unordered_map>

#include "run/step.h"

namespace torchcairn {

class Bases {
 public:
  // The steps must outlive it.
  explicit Bases(std::span<const Step> steps);

  // Null if the step is whole, or its base is gone.
  const Step* of(const Step& step) const;
  // The step, its base and so on. Unless one is gone, the last is whole.
  std::vector<const Step*> chain_of(const Step& step) const;
  bool is_broken(const Step& step) const { return chain_of(step).back()->summary.needs_base(); }
  // A rollback has left it behind, and has since replaced a step that it rests on.
  bool is_orphan(const Step& step) const { return step.superseded && is_broken(step); }

 private:
  std::unordered_map<std::string_view, const Step*> by_name_;
};

}  // namespace torchcairn
