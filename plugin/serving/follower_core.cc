#include "serving/follower_core.h"

#include <unistd.h>

#include <unordered_set>

#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "interop/open.h"
#include "restore/load.h"
#include "serving/served_step.h"

namespace torchcairn {
namespace {

// Seconds to wait for the requests that began before the last switch.
constexpr double kLongestLease = 10;

void check_all_fit(const Match& match) {
  if (match.status.is_complete()) return;
  throw MismatchError(
      formatted("its weights do not fit the model:\n{}\nUse select to name other weights, "
                "or exclude for keys that the model is to do without",
                mismatch_table(match.status)));
}

}  // namespace

FollowerCore::FollowerCore(const std::string& run, FollowOptions options)
    : options_(std::move(options)),
      choice_(run, options_, /*takes_foreign=*/false),
      process_(getpid()) {}

void FollowerCore::check_copies(const LiveState& one, const LiveState& other) const {
  std::unordered_set<const void*> addresses;
  for (const LiveTensor& tensor : one.tensors) addresses.insert(tensor.array->address());
  addresses.erase(nullptr);
  for (const KeyEntry& entry : walk_keys(other.graph, {.choose_rank = own_rank})) {
    const TensorId tensor = other.graph.vertices[entry.vertex].tensor;
    if (tensor == kNoId) continue;
    if (!options_.group &&
        other.tensors[tensor].blocks() != whole_blocks(other.graph.tensors[tensor].shape)) {
      throw InvalidArgumentError(
          formatted("{} is sharded, so its ranks could serve different steps. Give the follower "
                    "their group, and call refresh() on all of them",
                    key_text(entry.key)));
    }
    if (!addresses.contains(other.tensors[tensor].array->address())) continue;
    throw InvalidArgumentError(
        formatted("the follower's two copies of the model share {}, so a request could see it "
                  "change. Make a new model, with tensors of its own, in each call",
                  key_text(entry.key)));
  }
}

Switchboard::Serving FollowerCore::acquire() {
  if (options_.poll_seconds && getpid() != process_) {
    throw InvalidArgumentError(
        "the follower was made before this process was forked, and would never switch here. Make "
        "it in each worker");
  }
  if (const auto serving = switchboard_.acquire()) return *serving;
  throw NotFoundError(formatted("{} has had no {}step to serve yet. Call wait() first",
                                choice_.run().quoted(), options_.step == "best" ? "ranked " : ""));
}

RestoreOptions FollowerCore::restore_options() const {
  RestoreOptions options{.rename = options_.rename,
                         .cast = options_.cast,
                         .device = options_.device,
                         .io = options_.io,
                         .exclude = options_.exclude};
  if (options_.select) options.select = {*options_.select};
  return options;
}

std::optional<size_t> FollowerCore::next() {
  if (choice_.next() == nullptr) return std::nullopt;
  std::optional<size_t> spare;
  try {
    spare = switchboard_.wait_for_spare(kLongestLease);
  } catch (const CancelledError&) {
    choice_.finish(std::current_exception());
  }
  if (spare) return spare_ = *spare;
  choice_.put_off(
      CheckpointError(formatted("a lease from before the last switch has not ended in {} s. "
                                "Keep each for one request only",
                                kLongestLease)));
  return std::nullopt;
}

Restored FollowerCore::read(const std::function<const LiveState&()>& describe,
                            RestoreRequest& request, const SourceOpener& other) {
  const Candidate& candidate = choice_.current();
  unused_.clear();
  const auto take = [&](Source& source) {
    choose_weights(source, describe(), request);
    steps_.at(spare_).emplace(std::make_shared<ServedStep::Contents>(
        source, candidate.entry.position.step, next_path(), options_.io.memory_budget));
  };
  const auto open = [&]() -> std::shared_ptr<Source> {
    if (other || candidate.entry.is_file) {
      std::shared_ptr<Source> source = other ? other() : open_source(candidate.location.path());
      known_.at(spare_).clear();
      take(*source);
      return source;
    }
    const auto source = std::make_shared<NativeSource>(candidate.location);
    choice_.note_opened(source->summary());
    take(*source);
    return with_known_weights(
        source, describe(),
        {known_.at(spare_), known_.at(1 - spare_), choice_.served_identity(), shards_},
        /*knows_buffers=*/options_.eval);
  };
  request.review = [this, adapters = std::move(request.review)](Match& match) {
    if (adapters) adapters(match);
    if (options_.group) unused_ = std::exchange(match.status.unused, {});
    check_all_fit(match);
  };
  return restore_state(open, describe, request);
}

StepChoice::Take FollowerCore::switching(std::optional<ServedStep>& taken) {
  return [this, &taken](const Candidate& candidate) {
    switchboard_.switch_to({spare_, candidate.entry.position.step});
    taken = step_in(spare_);
  };
}

Verdict FollowerCore::agree() {
  std::optional<ServedStep> taken;
  const Verdict verdict = choice_.agree(switching(taken));
  announce(taken);
  return verdict;
}

bool FollowerCore::switch_if_read() {
  std::optional<ServedStep> taken;
  choice_.switch_if_read(switching(taken));
  announce(taken);
  return taken.has_value();
}

void FollowerCore::announce(const std::optional<ServedStep>& taken) {
  try {
    if (taken && options_.on_switch) options_.on_switch(*taken);
  } catch (const std::exception&) {
    report_callback_failure(std::current_exception());
  }
}

bool FollowerCore::waits_on(int64_t step, double seconds_left) {
  if (switchboard_.step() >= step) return false;
  if (!options_.group) {
    if (options_.poll_seconds && choice_.waits_for_caller()) return true;
    switchboard_.wait_for_step(step, seconds_left);
    return false;
  }
  if (!choice_.all_want(seconds_left > 0)) return false;
  sleep_unless_cancelled(options_.poll_seconds ? 0.01 : 0.1);
  return true;
}

void FollowerCore::report_callback_failure(const std::exception_ptr& failure) {
  const Failure cause = Failure::of([&] { std::rethrow_exception(failure); }).value();
  const std::string message = "on_switch has failed: " + cause.message();
  choice_.set_last_error(CheckpointError(message, cause.kind));
  log_warning(message);
}

}  // namespace torchcairn
