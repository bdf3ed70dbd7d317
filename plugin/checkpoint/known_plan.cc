#include "checkpoint/known_plan.h"

#include <mutex>

#include "base/process_local.h"
#include "checkpoint/outline.h"

namespace torchcairn {
namespace {

// A program may save its whole state and its best weights in turn.
constexpr size_t kPlansKept = 2;

struct KnownPlans {
  std::mutex mutex;
  std::map<int, std::vector<std::unique_ptr<KnownPlan>>> by_rank;
};

}  // namespace

std::unique_ptr<KnownPlan> take_known_plan(int rank, const std::string& outline) {
  auto& known = process_local<KnownPlans>();
  const std::scoped_lock lock(known.mutex);
  auto& plans = known.by_rank[rank];
  const auto found = std::ranges::find(plans, outline, &KnownPlan::outline);
  if (found == plans.end()) return nullptr;
  std::unique_ptr<KnownPlan> plan = std::move(*found);
  plans.erase(found);
  return plan;
}

void keep_known_plan(int rank, std::unique_ptr<KnownPlan> plan) {
  auto& known = process_local<KnownPlans>();
  const std::scoped_lock lock(known.mutex);
  auto& plans = known.by_rank[rank];
  if (plans.size() == kPlansKept) plans.erase(plans.begin());
  plans.push_back(std::move(plan));
}

// It is [the plan's id, the values].
Value propose_repeat(const KnownPlan& plan, const OfferedState& state) {
  if (plan.orders.save_id.empty()) return {};
  Value::List values;
  for (const Node& node : state.live.graph.nodes) {
    if (is_plain_value(node)) values.push_back(node.value);
  }
  Value::List parts = {plan.orders.save_id};
  parts.push_back(Value::list(std::move(values)));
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
