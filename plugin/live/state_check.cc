#include "live/state_check.h"

#include <algorithm>
#include <array>

#include "group/operation.h"

namespace torchcairn {

// The report is a dict that says of each prefix whether the rank has it.
Value NameCheck::report(const LiveState& state, const std::vector<std::string>& prefixes,
                        Growth growth) {
  if (prefixes.empty()) return {};
  const std::vector<std::string> idle = idle_prefixes(
      prefixes, state.graph, walk_keys(state.graph, {.choose_rank = own_rank}), growth);
  const Selection sorted(prefixes);
  Value::Items found;
  for (const std::string& prefix : sorted.prefixes())
    found.emplace_back(prefix, !std::ranges::binary_search(idle, prefix));
  return Value::dict(std::move(found));
}

void NameCheck::add(const Value& report) {
  for (const auto& [prefix, is_met] : report.items()) is_met_[prefix] |= is_met.as_bool();
}

std::vector<std::string> NameCheck::idle() const {
  std::vector<std::string> idle;
  for (const auto& [prefix, is_met] : is_met_) {
    if (!is_met) idle.push_back(prefix);
  }
  return idle;
}

void check_state(const std::function<LiveState()>& describe, const SaveOptions& options) {
  const auto narrowed = std::views::keys(options.store_as);
  const auto offer = [&] {
    LiveState state = describe();
    const Value exclusions = NameCheck::report(state, options.exclude);
    cut_excluded(state.graph, options.exclude);
    cut_excluded(state.graph, state.excluded);
    check_keys_differ(state.graph, walk_keys(state.graph, {.choose_rank = own_rank}));
    // Each save checks these again, so what may still come can wait.
    std::vector<std::string> inference;
    if (options.inference) inference.push_back(*options.inference);
    return Value::list(
        {exclusions,
         NameCheck::report(state, {narrowed.begin(), narrowed.end()}, Growth::kExpected),
         NameCheck::report(state, inference, Growth::kExpected)});
  };
  std::array<NameCheck, 3> checks;
  const auto take = [&](int, const Value& reports) {
    for (size_t i = 0; i < checks.size(); ++i) checks.at(i).add(reports.as_list().at(i));
  };
  const auto decide = [&] {
    refuse_idle("exclude", checks[0].idle(), kAdviceForIdleExclusions);
    refuse_idle("store_as", checks[1].idle());
    refuse_idle("inference", checks[2].idle());
    return Value();
  };
  GroupOperation(options.group, "check of a manager's state", options.timeout)
      .exchange<Value, Value>(Round::kLast, {.offer = offer, .take = take, .decide = decide});
}

}  // namespace torchcairn
