#include "checkpoint/known_plan.h"

#include "checkpoint/outline.h"

namespace torchcairn {

std::unique_ptr<KnownPlan> KnownPlans::take(const std::string& outline) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(plans_, outline, &KnownPlan::outline);
  if (found == plans_.end()) return nullptr;
  std::unique_ptr<KnownPlan> plan = std::move(*found);
  plans_.erase(found);
  return plan;
}

void KnownPlans::keep(std::unique_ptr<KnownPlan> plan) {
  constexpr size_t kPlansKept =
      2;  // A program may save its whole state and its best weights in turn.
  const std::scoped_lock lock(mutex_);
  if (plans_.size() == kPlansKept) plans_.erase(plans_.begin());
  plans_.push_back(std::move(plan));
}

// It is [the plan's id, the values].
Value propose_repeat(const KnownPlan& plan, const OfferedState& state) {
  if (plan.orders.save_id.empty()) return {};
  Value::List parts = {plan.orders.save_id};
  parts.push_back(Value::list(plain_values_of(state.live)));
  return Value::list(std::move(parts));
}

void Repetition::add(KnownPlan& own, int rank, const Value& proposal) {
  is_possible_ = is_possible_ && own.whole && !proposal.is_none() &&
                 proposal.as_list().at(0) == Value(own.orders.save_id);
  if (!is_possible_ || !own.whole) return;
  const Value::List& values = proposal.as_list().at(1).as_list();
  RankContents& contents = own.whole->contents;
  for (const auto& [place, node] : contents.share_of(rank).values)
    contents.add_value(own.whole->manifest.graph, node, rank, values.at(place));
}

}  // namespace torchcairn
