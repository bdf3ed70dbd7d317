#include <algorithm>

#include "base/call_lock.h"
#include "checkpoint/load.h"
#include "checkpoint/save.h"
#include "manager/numbered.h"
#include "manager/warm_start.h"
#include "shim/arguments.h"
#include "shim/verb.h"

namespace torchcairn::shim {
namespace {

// What is left of a restore once Python has its results.
struct Outcome {
  Status status;
  RestoreRequest request;
  std::shared_ptr<Source> source;  // While keys are pending.
  CallLock turn{"the status"};

  void release_unless_pending() {
    if (status.pending.empty()) source.reset();
  }
};

std::function<const LiveState&()> live_state(const Call& call) {
  return [&]() -> const LiveState& { return call.state().state; };
}

SaveRequest save_request(const Call& call) {
  return {call["path"].as_string(), [&] { return std::move(call.state().state); },
          save_options(call.arguments)};
}

Reply save(const Call& call) {
  save_now(save_request(call));
  return {};
}

Reply save_async(const Call& call) {
  return {.value = true, .handle = save_in_background(save_request(call))};
}

Reply save_is_done(const Call& call) { return {call.subject_as<BackgroundSave>().wait_for(0)}; }

Reply wait_for_save(const Call& call) {
  call.subject_as<BackgroundSave>().wait();
  return {};
}

Reply wait_for_snapshot(const Call& call) {
  call.subject_as<BackgroundSave>().wait_for_snapshot();
  return {};
}

Reply finish_saves(const Call& /*call*/) { return {finish_for_exit()}; }

Reply restore(const Call& call) {
  const RestoreRequest request = restore_request(call.arguments);
  return restored_reply(call, restore_state(opener(call), live_state(call), request), request);
}

Reply start_warm(const Call& call) {
  RestoreRequest request = restore_request(call.arguments);
  Restored restored = warm_start(latest_opener(call), live_state(call), request);
  const RunProgress progress = read_progress(*restored.source);
  request.options.select.clear();  // It named the saved weights; all of the model is wanted.
  Reply reply = restored_reply(call, std::move(restored), request);
  reply.value = Value::list({std::move(reply.value), to_value(progress.epoch),
                             to_value(progress.learning_rate), to_value(progress.best_metric)});
  return reply;
}

// Restores what is pending under "key" into a child that has just been attached.
Reply restore_attached(const Call& call) {
  auto& outcome = call.subject_as<Outcome>();
  if (!outcome.source) return {};
  RestoreRequest request = outcome.request;
  request.within = call["key"].as_string();
  if (const std::shared_ptr<Group> group = std::exchange(request.options.group, nullptr)) {
    request.rank = group->rank();
    request.world_size = group->size();
  }
  Restored restored = restore_state([&] { return outcome.source; }, live_state(call), request);
  absorb_status(outcome.status, request.within, restored.status);
  outcome.release_unless_pending();
  return restored_reply(call, std::move(restored), request);
}

// Takes what load_state_dict() made of its part, or how applying the results failed.
Reply finish_restore(const Call& call) {
  auto& outcome = call.subject_as<Outcome>();
  const bool is_shared = call["shared"].as_bool();
  apply_together(is_shared ? outcome.request.options : RestoreOptions(), [&] {
    if (call.failure) std::rethrow_exception(call.failure);
    Status refused{.missing = to_strings(call["missing"]),
                   .unused = to_strings(call["unused"]),
                   .cast = to_strings(call["cast"])};
    for (const auto& [key, reason] : call["reasons"].items())
      refused.reasons[key] = reason.as_string();
    amend_status(outcome.status, std::move(refused), outcome.request.options);
  });
  return {outcome.status.is_complete()};
}

Reply get_status(const Call& call) { return {to_value(call.subject_as<Outcome>().status)}; }

Reply assert_status(const Call& call) {
  const Status& status = call.subject_as<Outcome>().status;
  const std::string& level = call["level"].as_string();
  if (level == "consumed") status.assert_consumed();
  if (level == "existing") status.assert_existing_objects_matched();
  if (level == "nontrivial") status.assert_nontrivial_match();
  return {};
}

Reply drop_pending(const Call& call) {
  auto& outcome = call.subject_as<Outcome>();
  outcome.status.pending.clear();
  outcome.release_unless_pending();
  return {};
}

template <Reply (*kVerb)(const Call&)>
Reply in_turn(const Call& call) {
  const std::scoped_lock turn(call.subject_as<Outcome>().turn);
  return kVerb(call);
}

Reply loaded_reply(Loaded loaded) { return {to_rows(loaded.graph), std::move(loaded.arrays)}; }

Reply load(const Call& call) {
  const LoadOptions options = load_options(call.arguments);
  return loaded_reply(load_state(opener(call), options, tensor_factory(options.device)));
}

Reply load_inference(const Call& call) {
  const LoadOptions options = load_options(call.arguments);
  return loaded_reply(
      load_inference_state(latest_opener(call), options, tensor_factory(options.device)));
}

Reply inspect(const Call& call) { return {to_value(inspect_checkpoint(opener(call)))}; }

Reply verify(const Call& call) {
  verify_checkpoint(opener(call), io_options(call.arguments));
  return {};
}

Reply read_asset(const Call& call) {
  Asset asset = load_asset(opener(call), call["name"].as_string());
  return {Value::list({Value::bytes(std::move(asset.contents)), asset.is_json})};
}

Reply find_latest(const Call& call) {
  const std::optional<std::string> path = latest_numbered(call["prefix"].as_string());
  return {path ? Value::bytes(*path) : Value()};
}

}  // namespace

Described& Call::state() const {
  if (failure) std::rethrow_exception(failure);
  if (!described) throw InvalidArgumentError("the call has no state");
  return *described;
}

Reply restored_reply(const Call& call, Restored restored, const RestoreRequest& request) {
  Reply reply;
  // Only the tensors that results refer to go back: [destination, live position, had a layout].
  Value::List origins;
  std::unordered_map<TensorId, TensorId> returned;
  for (Node& node : restored.results.nodes) {
    if (node.tensor == kNoId) continue;
    const auto [known, is_new] = returned.try_emplace(node.tensor, returned.size());
    if (is_new) {
      const TensorRead& read = restored.reads[node.tensor];
      origins.push_back(Value::list(
          {static_cast<int>(read.destination),
           read.live == kNoId ? -1 : call.state().positions[read.live],
           static_cast<int>(!restored.source->graph().tensors[read.saved].layout.empty())}));
      reply.arrays.push_back(restored.arrays[node.tensor]);
    }
    node.tensor = known->second;
  }
  Value::List deliveries;
  for (const Delivery& delivery : restored.deliveries) {
    deliveries.push_back(Value::list({delivery.live, delivery.result, delivery.key}));
  }
  reply.value = Value::dict({{"rows", to_rows(restored.results)},
                             {"origins", Value::list(std::move(origins))},
                             {"deliveries", Value::list(std::move(deliveries))},
                             {"complete", restored.status.is_complete()},
                             {"pending", Value::list_of(restored.status.pending)}});

  const auto outcome =
      std::make_shared<Outcome>(std::move(restored.status), request, std::move(restored.source));
  outcome->release_unless_pending();
  if (outcome->source) outcome->source->hold();
  reply.handle = outcome;
  return reply;
}

std::vector<Verb> checkpoint_verbs() {
  return {{"_save", save},
          {"_save_async", save_async},
          {"_save_is_done", save_is_done},
          {"_wait_for_save", wait_for_save},
          {"_wait_for_snapshot", wait_for_snapshot},
          {"_finish_saves", finish_saves},
          {"_restore", restore},
          {"_warm_start", start_warm},
          {"_restore_attached", in_turn<restore_attached>},
          {"_finish_restore", in_turn<finish_restore>},
          {"_status", in_turn<get_status>},
          {"_assert_status", in_turn<assert_status>},
          {"_drop_pending", in_turn<drop_pending>},
          {"_load", load},
          {"_load_inference", load_inference},
          {"_inspect", inspect},
          {"_verify", verify},
          {"_read_asset", read_asset},
          {"_latest_numbered", find_latest}};
}

}  // namespace torchcairn::shim
