#include "manager/manager_core.h"
#include "manager/settings.h"
#include "shim/arguments.h"
#include "shim/verb.h"

namespace torchcairn::shim {
namespace {

ManagerCore& run_of(const Call& call) { return call.subject_as<ManagerCore>(); }

std::optional<int64_t> optional_step(const Call& call) {
  return call["step"].is_none() ? std::nullopt : std::optional(call["step"].as_int());
}

Reply open(const Call& call) {
  const Value& directory = call["directory"];
  const auto run = std::make_shared<ManagerCore>(
      directory.is_none() ? std::nullopt : std::optional(directory.as_string()),
      manager_options(call.arguments));
  if (!run->directory()) return {.value = Value::list({Value(), Value::list({})}), .handle = run};
  return {.value = Value::list({Value::bytes(run->directory()->path()),
                                Value::list_of(signals_to_save_on(run->options()))}),
          .handle = run};
}

Reply restore(const Call& call) {
  ManagerCore& run = run_of(call);
  RestoreRequest request = restore_request(call.arguments);
  std::optional<Restored> restored = run.restore(
      optional_step(call), [&]() -> const LiveState& { return call.state().state; }, request);
  if (!restored) return {};
  Reply reply = restored_reply(call, std::move(*restored), request);
  reply.value = Value::list({std::move(reply.value), run.restored().value_or(Position()).step});
  return reply;
}

Reply step_is_due(const Call& call) {
  return {run_of(call).step_is_due(call["step"].as_int(), call["force"].as_bool())};
}

Reply recovery_is_due(const Call& call) {
  return {run_of(call).recovery_is_due({call["epoch"].as_int(), call["batch"].as_int()},
                                       call["force"].as_bool())};
}

Reply save(const Call& call) {
  ManagerCore& run = run_of(call);
  run.save([&] { return std::move(call.state().state); }, to_metrics(call["metrics"]),
           save_options(call.arguments));
  return {.value = run.in_flight() != nullptr, .handle = run.in_flight()};
}

Reply report(const Call& call) {
  run_of(call).report(to_metrics(call["metrics"]));
  return {};
}

Reply progress(const Call& call) {
  const ManagerCore& run = run_of(call);
  return {Value::dict({{"recovery", to_value(run.recovery())},
                       {"needs_first_restore", run.needs_first_restore()}})};
}

Reply should_stop(const Call& call) { return {run_of(call).should_stop()}; }

Reply history(const Call& call) {
  const History found = run_of(call).history();
  return {Value::dict(
      {{"steps", Value::list_of(found.steps())}, {"latest_step", to_value(found.latest_step())}})};
}

Reply best(const Call& call) {
  const auto [step, metric] = run_of(call).best();
  return {Value::dict({{"step", to_value(step)}, {"metric", to_value(metric)}})};
}

Reply path(const Call& call) { return {Value::bytes(run_of(call).path(call["step"].as_int()))}; }

Reply enter_loop(const Call& call) { return {run_of(call).enter_loop(call["name"].as_string())}; }

Reply next_round(const Call& call) {
  return {to_value(run_of(call).next_round(call["count"].as_int()))};
}

Reply finish_round(const Call& call) {
  return {run_of(call).finish_round(call["is_last"].as_bool())};
}

template <void (ManagerCore::*kMethod)()>
Reply plain(const Call& call) {
  (run_of(call).*kMethod)();
  return {};
}

template <Reply (*kVerb)(const Call&)>
Reply in_turn(const Call& call) {
  const std::scoped_lock turn(run_of(call).turn());
  return kVerb(call);
}

}  // namespace

std::vector<Verb> manager_verbs() {
  return {{"_run_open", open},
          {"_run_restore", in_turn<restore>},
          {"_run_step_is_due", in_turn<step_is_due>},
          {"_run_recovery_is_due", in_turn<recovery_is_due>},
          {"_run_save", in_turn<save>},
          {"_run_report", in_turn<report>},
          {"_run_progress", in_turn<progress>},
          {"_run_should_stop", should_stop},
          {"_run_history", history},
          {"_run_best", best},
          {"_run_path", path},
          {"_run_enter_loop", in_turn<enter_loop>},
          {"_run_next_round", in_turn<next_round>},
          {"_run_finish_round", in_turn<finish_round>},
          {"_run_leave_loop", in_turn<plain<&ManagerCore::leave_loop>>},
          {"_run_wait", in_turn<plain<&ManagerCore::wait>>},
          {"_run_close", in_turn<plain<&ManagerCore::close>>}};
}

}  // namespace torchcairn::shim
