#include "adapters/restoration.h"

#include <ATen/ops/zeros.h>

#include "base/text.h"
#include "serving/follower_core.h"

namespace torchcairn {
namespace {

// Sends the tensors of a refused result to new memory, so that the live ones stay as they are.
void divert_reads(Match& match, NodeId result) {
  std::vector<bool> seen(match.results.nodes.size());
  for (std::vector<NodeId> open = {result}; !open.empty();) {
    const NodeId id = open.back();
    open.pop_back();
    if (seen[id]) continue;
    seen[id] = true;
    const Node& node = match.results.nodes[id];
    for (const Edge& edge : node.children) open.push_back(edge.child);
    if (node.tensor != kNoId && match.reads[node.tensor].destination == Destination::kInPlace)
      match.reads[node.tensor].destination = Destination::kLike;
  }
}

Rebuilder rebuilder_of(const LiveState& live) {
  return {live.graph, [&live](TensorId id) { return tensor_of(*live.tensors[id].array); }};
}

}  // namespace

std::function<const LiveState&()> StateRestoration::describer() {
  return [this]() -> const LiveState& {
    if (!description_) description_ = describe(state_, Purpose::kRestore);
    return description_->live;
  };
}

RestoreRequest StateRestoration::request() {
  return {.options = options_,
          .make_array = tensor_factory(options_.device),
          .review = [this](Match& match) { review(match); }};
}

// C++ objects have fixed types, which matching does not know of.
void StateRestoration::review(Match& match) const {
  Rebuilder live = rebuilder_of(description_->live);
  Rebuilder stand_ins(match.results, [zero = at::zeros({})](TensorId) { return zero; }, &live);
  const auto is_refused = [&](const Delivery& delivery) {
    try {
      description_->targets.at(delivery.live)(stand_ins.build(delivery.result));
      return false;
    } catch (const CheckpointError& error) {
      match.status.reasons.emplace(delivery.key, error.message());
      std::erase_if(match.status.restored,
                    [&](const std::string& key) { return is_under(key, delivery.key); });
      divert_reads(match, delivery.result);
      return true;
    }
  };
  for (const auto& review : description_->reviews) review(match.status);
  if (std::erase_if(match.deliveries, is_refused) > 0 || !description_->reviews.empty())
    tidy_status(match.status);
}

Status StateRestoration::finish(Restored restored) const {
  apply_together(options_, [&] { apply(restored); });
  return std::move(restored.status);
}

void StateRestoration::apply(const Restored& restored) const {
  Rebuilder live = rebuilder_of(description_->live);
  Rebuilder results(
      restored.results, [&](TensorId id) { return tensor_of(*restored.arrays[id]); }, &live);
  for (const Delivery& delivery : restored.deliveries) {
    try {
      description_->targets.at(delivery.live)(results.build(delivery.result))();
    } catch (const std::exception& error) {
      throw MismatchError(refusal_text(delivery.key, first_line(error.what())));
    }
  }
  for (const Assignment& ending : description_->endings) ending();
}

void fill_from_run(FollowerCore& follower, const State& model) {
  StateRestoration restoration(model, follower.restore_options());
  RestoreRequest request = restoration.request();
  restoration.finish(follower.read(restoration.describer(), request));
}

}  // namespace torchcairn
