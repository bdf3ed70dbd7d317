// Finds out before a save, or long before it, whether a state and its options will do.
#pragma once

#include "graph/exclusion.h"
#include "live/live_state.h"
#include "torchcairn/options.h"

namespace torchcairn {

constexpr std::string_view kAdviceForIdleExclusions =
    "For a key that may not be there, pass a function";

// Finds the prefixes that name nothing on any rank.
class NameCheck {
 public:
  // A rank's message.
  static Value report(const LiveState& state, const std::vector<std::string>& prefixes,
                      Growth growth = Growth::kNone);

  // On rank 0.
  void add(const Value& report);
  std::vector<std::string> idle() const;

 private:
  std::map<std::string, bool> is_met_;
};

// Throws on all ranks what describing throws on any, and for options that name no key. It reads no
// tensor, so the state may have yet to be restored.
void check_state(const std::function<LiveState()>& describe, const SaveOptions& options);

}  // namespace torchcairn
