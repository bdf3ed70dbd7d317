#include "serving/follower_core.h"

#include <unistd.h>

#include <cmath>
#include <unordered_set>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/load.h"
#include "group/channel.h"
#include "interop/open.h"
#include "serving/served_step.h"

namespace torchcairn {
namespace {

// Seconds to wait for the requests that began before the last switch.
constexpr double kLongestLease = 10;
constexpr int64_t kMostLooksAtStart = 20;

void check_all_fit(const Match& match) {
  if (match.status.is_complete()) return;
  throw MismatchError(
      formatted("its weights do not fit the model:\n{}\nUse select to name other weights, "
                "or exclude for keys that the model is to do without",
                mismatch_table(match.status)));
}

}  // namespace

FollowerCore::FollowerCore(const std::string& run, FollowOptions options)
    : run_(Location::resolve(run)),
      options_(std::move(options)),
      process_(getpid()),
      candidates_(run_, options_.step == "best") {
  if (options_.step != "latest" && options_.step != "best") {
    throw InvalidArgumentError(
        formatted("a follower's step is 'latest' or 'best', not {}", quote(options_.step)));
  }
  const double seconds = options_.poll_seconds.value_or(1);
  if (!(seconds > 0) || !std::isfinite(seconds))
    throw InvalidArgumentError(formatted("poll_seconds must be above 0, not {}", seconds));
  Workload::plan(options_.io, {});
}

void FollowerCore::check_apart(const LiveState& one, const LiveState& other) {
  std::unordered_set<const void*> addresses;
  for (const LiveTensor& tensor : one.tensors) addresses.insert(tensor.array->address());
  addresses.erase(nullptr);
  for (const KeyEntry& entry : walk_keys(other.graph, {.choose_rank = own_rank})) {
    const TensorId tensor = other.graph.nodes[entry.node].tensor;
    if (tensor == kNoId || !addresses.contains(other.tensors[tensor].array->address())) continue;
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
                                run_.quoted(), options_.step == "best" ? "ranked " : ""));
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

void FollowerCore::look(Occasion occasion) {
  occasion_ = occasion;
  untried_.clear();
  first_failure_.reset();
  ++looks_;
  std::vector<Candidate> found;
  try {
    found = candidates_.find(served_);
  } catch (const CheckpointError& error) {
    if (occasion == Occasion::kStart || error.kind() == ErrorKind::kCancelled) throw;
    set_last_error(error);
    if (std::exchange(listing_failure_, error.what()) != error.what())
      log_warning(
          formatted("cannot look for new steps, so {}: {}", what_serves(), error.message()));
    return;
  }
  if (!std::exchange(listing_failure_, "").empty()) set_last_error({});
  std::unordered_set<std::string> commits;
  for (const Candidate& candidate : found) commits.insert(candidate.entry.commit_name());
  std::erase_if(refusals_, [&](const auto& refusal) { return !commits.contains(refusal.first); });
  first_choice_ = found.empty() ? "" : found[0].entry.commit_name();
  for (Candidate& candidate : found) {
    const auto refusal = refusals_.find(candidate.entry.commit_name());
    if (occasion == Occasion::kPoll && refusal != refusals_.end() &&
        looks_ < refusal->second.next_try)
      continue;
    untried_.push_back(std::move(candidate));
  }
}

std::optional<size_t> FollowerCore::next() {
  while (untried_.empty() && occasion_ == Occasion::kStart && !served_ && first_failure_) {
    const CheckpointError failure = *first_failure_;
    const bool was_pruned =
        failure.kind() == ErrorKind::kReplaced || failure.kind() == ErrorKind::kNotFound;
    if (!was_pruned || looks_ == kMostLooksAtStart) {
      throw_error(failure.kind(), formatted("no step of {} can be served. The first choice: {}",
                                            run_.quoted(), failure.message()));
    }
    look(Occasion::kStart);
  }
  if (untried_.empty()) return std::nullopt;
  const std::optional<size_t> spare = switchboard_.wait_for_spare(kLongestLease);
  if (spare) return spare_ = *spare;
  refuse(untried_.front(),
         CheckpointError(formatted("a lease from before the last switch has not ended in {} s. "
                                   "Keep each for one request only",
                                   kLongestLease)));
  refusals_[untried_.front().entry.commit_name()] = {};  // It is no fault of the step's.
  untried_.clear();
  return std::nullopt;
}

Restored FollowerCore::read(const std::function<const LiveState&()>& describe,
                            RestoreRequest& request, const SourceOpener& other) {
  Candidate& candidate = untried_.at(0);
  if (const auto& failure = candidate.entry.failure)
    throw_error(failure->kind(), std::string(failure->message()));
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
    candidate.entry.summary = source->summary();
    take(*source);
    return with_known_weights(source, describe(), known_.at(spare_), known_.at(1 - spare_),
                              served_ ? served_->summary.identity() : "",
                              /*knows_buffers=*/options_.eval);
  };
  request.review = [adapters = std::move(request.review)](Match& match) {
    if (adapters) adapters(match);
    check_all_fit(match);
  };
  return restore_state(open, describe, request);
}

bool FollowerCore::finish(const std::exception_ptr& failure) {
  const Candidate candidate = std::move(untried_.at(0));
  untried_.pop_front();
  if (failure) {
    const Failure cause = Failure::of([&] { std::rethrow_exception(failure); }).value();
    if (cause.kind == ErrorKind::kCancelled) std::rethrow_exception(failure);
    refuse(candidate, CheckpointError(cause.message, cause.kind));
    // The run has moved on, and the steps before this one are no reason to go back.
    if (cause.kind == ErrorKind::kReplaced || cause.kind == ErrorKind::kNotFound) untried_.clear();
    return false;
  }
  if (candidate.entry.commit_name() == first_choice_) set_last_error({});
  switchboard_.switch_to({spare_, candidate.entry.position.step});
  served_ = candidate.entry;
  untried_.clear();
  log_info("serving " + candidate.location.path());
  try {
    if (options_.on_switch) options_.on_switch(step_in(spare_));
  } catch (const std::exception&) {
    report_callback_failure(std::current_exception());
  }
  return true;
}

void FollowerCore::report_callback_failure(const std::exception_ptr& failure) {
  const Failure cause = Failure::of([&] { std::rethrow_exception(failure); }).value();
  const std::string message = "on_switch has failed: " + cause.message;
  set_last_error(CheckpointError(message, cause.kind));
  log_warning(message);
}

std::optional<CheckpointError> FollowerCore::last_error() const {
  const std::scoped_lock lock(error_mutex_);
  return last_error_;
}

void FollowerCore::set_last_error(std::optional<CheckpointError> error) {
  const std::scoped_lock lock(error_mutex_);
  last_error_ = std::move(error);
}

// It may pass, as when a copy is still arriving, so the step is tried again.
void FollowerCore::refuse(const Candidate& candidate, const CheckpointError& error) {
  std::string_view cause = error.message();
  if (cause.ends_with(kPartlyWritten)) cause.remove_suffix(kPartlyWritten.size());
  if (!first_failure_) {
    first_failure_.emplace(std::string(cause), error.kind());
    set_last_error(CheckpointError(
        formatted("passed over {}: {}", candidate.location.quoted(), cause), error.kind()));
  }
  const auto [known, is_new] = refusals_.try_emplace(candidate.entry.commit_name());
  Refusal& refusal = known->second;
  constexpr int64_t kLongestPause = 1024;
  refusal.pause = std::min(2 * refusal.pause, kLongestPause);
  refusal.next_try = looks_ + refusal.pause;
  if (is_new) {
    log_warning(
        formatted("passing over {}, so {}: {}", candidate.location.quoted(), what_serves(), cause));
  }
}

std::string FollowerCore::what_serves() const {
  return served_ ? served_->position.to_string() + " goes on serving" : "no step serves yet";
}

}  // namespace torchcairn
