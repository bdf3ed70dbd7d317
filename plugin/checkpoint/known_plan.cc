#include "checkpoint/known_plan.h"

#include <mutex>

#include "base/process_local.h"
#include "checkpoint/outline.h"
#include "format/hash.h"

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

// It is [the plan's id, a digest of the replicas, those of the generators, the values].
Value propose_repeat(const KnownPlan& plan, const OfferedState& state) {
  if (plan.id.empty()) return {};
  std::string digests;
  for (const std::string& digest : state.digests) digests += digest;
  Value::List values;
  for (const Node& node : state.live.graph.nodes) {
    if (is_plain_value(node)) values.push_back(node.value);
  }
  Value::List parts = {plan.id, hash_of(digests),
                       Value::list_of(std::views::values(state.generators))};
  parts.push_back(Value::list(std::move(values)));
  return Value::list(std::move(parts));
}

void Repetition::add(KnownPlan& own, int rank, const Value& proposal) {
  is_possible_ = is_possible_ && takes(own, rank, proposal);
}

bool Repetition::takes(KnownPlan& own, int rank, const Value& proposal) {
  if (!own.whole || proposal.is_none() || proposal.as_list().at(0) != Value(own.id)) return false;
  const Value::List& parts = proposal.as_list();
  const SavePlan::Contribution& contribution = own.whole->contributions.at(rank);
  if (digests_.try_emplace(contribution.replicas, parts.at(1)).first->second != parts[1])
    return false;
  for (const auto& [position, node] : contribution.generators) {
    const Value& digest = parts.at(2).as_list().at(position);
    if (generators_.try_emplace(node, digest).first->second != digest) return false;
  }
  std::vector<Node>& nodes = own.whole->manifest.graph.nodes;
  has_value_.resize(nodes.size());
  for (const auto& [position, node] : contribution.values) {
    const Value& value = parts.at(3).as_list().at(position);
    if (has_value_[node] && nodes[node].value != value) return false;
    if (!has_value_[node]) nodes[node].value = value;
    has_value_[node] = true;
  }
  return true;
}

}  // namespace torchcairn
