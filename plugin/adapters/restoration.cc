#include "adapters/restoration.h"

#include <ATen/ops/zeros.h>

#include "adapters/key_options.h"
#include "adapters/ownership.h"
#include "base/text.h"
#include "serving/follower_core.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn {
namespace {

// Sends the tensors of a refused result to new memory, so that the live ones stay as they are.
void divert_reads(Match& match, VertexId result) {
  std::vector<bool> seen(match.results.vertices.size());
  for (std::vector<VertexId> open = {result}; !open.empty();) {
    const VertexId id = open.back();
    open.pop_back();
    if (seen[id]) continue;
    seen[id] = true;
    const Vertex& vertex = match.results.vertices[id];
    for (const Edge& edge : vertex.children) open.push_back(edge.child);
    if (vertex.tensor != kNoId && match.reads[vertex.tensor].destination == Destination::kInPlace)
      match.reads[vertex.tensor].destination = Destination::kLike;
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
  RestoreRequest request{.options = options_,
                         .make_array = tensor_factory(options_.device),
                         .review = [this](Match& match) { review(match); }};
  request.set_keys(key_choice_in(options_));
  return request;
}

void StateRestoration::check(const State& saved) {
  const LiveState stored = describe(saved, Purpose::kLook).live;
  const LiveState& live = description_.emplace(describe(state_, Purpose::kRestore)).live;
  Match found =
      match(stored.graph, live.graph, live.parameters,
            {.cast = options_.cast, .same_contents = [](TensorId, TensorId) { return true; }});
  review(found);
  if (!found.status.is_complete())
    throw MismatchError("a new one does not fit what was saved:\n" + mismatch_table(found.status));
}

// C++ objects have fixed types, which matching does not know of.
void StateRestoration::review(Match& match) const {
  Rebuilder live = rebuilder_of(description_->live);
  const auto zeros_like = [&](TensorId read) {
    const TensorSpec& spec = match.results.tensors[read];
    return at::zeros({int64_t(element_size(spec.dtype))}, at::kByte)
        .view(scalar_type_of(spec.dtype))
        .as_strided(spec.shape, Shape(spec.shape.size()));
  };
  Rebuilder stand_ins(match.results, zeros_like, &live);
  const FittingPass pass(/*is_trial=*/true, options_.cast);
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
  const FittingPass pass(/*is_trial=*/false, options_.cast);
  for (const Delivery& delivery : restored.deliveries) {
    try {
      const Accept& accept = description_->targets.at(delivery.live);
      if (const Assignment assign = accept(results.build(delivery.result))) assign();
    } catch (const std::exception& error) {
      throw MismatchError(refusal_text(delivery.key, first_line(error.what())));
    }
  }
  for (const Assignment& ending : description_->endings) ending();
}

Status restore_from(const State& loaded, const State& state, RestoreOptions options) {
  StateRestoration restoration(state, std::move(options));
  const auto open = [&] {
    return memory_source("the loaded state", describe(loaded, Purpose::kSave).live);
  };
  return restoration.finish(restore_state(open, restoration.describer(), restoration.request()));
}

void fill_from_run(FollowerCore& follower, const State& model) {
  StateRestoration restoration(model, follower.restore_options());
  RestoreRequest request = restoration.request();
  restoration.finish(follower.read(restoration.describer(), request));
}

}  // namespace torchcairn
