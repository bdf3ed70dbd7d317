#include "serving/step_choice.h"

#include <cmath>

#include "base/log.h"
#include "base/text.h"
#include "restore/restore.h"

namespace torchcairn {
namespace {

constexpr int64_t kMostRoundsInASearch = 40;

bool means_pruned(ErrorKind kind) {
  return kind == ErrorKind::kReplaced || kind == ErrorKind::kNotFound;
}

}  // namespace

StepChoice::StepChoice(const std::string& run, const FollowOptions& options, bool takes_foreign)
    : run_(Location::resolve(run)),
      group_(options.group),
      timeout_(options.timeout),
      candidates_(run_, options.step == "best", takes_foreign) {
  if (options.step != "latest" && options.step != "best") {
    throw InvalidArgumentError(
        formatted("a follower's step is 'latest' or 'best', not {}", quote(options.step)));
  }
  const double seconds = options.poll_seconds.value_or(1);
  if (!(seconds > 0) || !std::isfinite(seconds))
    throw InvalidArgumentError(formatted("poll_seconds must be above 0, not {}", seconds));
  Workload::plan(options.io, {});
}

StepName StepChoice::name_of(const Candidate& candidate) {
  return {candidate.entry.commit_name(), candidate.entry.position.step, candidate.location.path()};
}

bool StepChoice::has_read(const std::string& commit) const {
  return read_ && read_->entry.commit_name() == commit;
}

void StepChoice::begin(Trigger trigger, std::optional<int64_t> number) {
  const std::scoped_lock lock(lock_);
  trigger_ = trigger;
  number_ = number;
  rounds_left_ = kMostRoundsInASearch;
  complaint_.reset();
  passed_over_.clear();
  if (trigger == Trigger::kPoll) return;
  waits_for_caller_ = number.has_value();
  pinned_.reset();
  rejections_.clear();
}

void StepChoice::look() {
  std::unique_lock lock(lock_);
  untried_.clear();
  is_reading_ = false;
  ++looks_;
  const std::optional<StepName> pinned = pinned_;
  const std::optional<Step> served = holds_served_ ? served_ : std::nullopt;
  if (pinned && has_read(pinned->commit)) return;
  lock.unlock();
  std::vector<Candidate> found;
  const std::optional<Failure> failure = Failure::of([&] { found = find(pinned, served); });
  if (failure && failure->kind == ErrorKind::kCancelled) failure->raise();
  lock.lock();
  if (!failure) return queue(std::move(found));
  if (pinned) return refuse(*pinned, *failure);
  if (number_) read_.reset();
  if (!complaint_) complaint_ = failure;
  if (trigger_ != Trigger::kStart && !number_)
    report_listing_failure(CheckpointError(failure->message(), failure->kind));
}

std::vector<Candidate> StepChoice::find(const std::optional<StepName>& pinned,
                                        const std::optional<Step>& served) {
  if (!pinned)
    return number_ ? std::vector{candidates_.find_step(*number_)} : candidates_.find(served);
  for (Candidate& candidate : candidates_.find({})) {
    if (candidate.entry.commit_name() == pinned->commit) return {std::move(candidate)};
  }
  Candidate older = candidates_.find_step(pinned->number);
  if (older.entry.commit_name() == pinned->commit) return {std::move(older)};
  throw ReplacedError("another rank sees another save there. Give all ranks the same run");
}

void StepChoice::report_listing_failure(const CheckpointError& error) {
  set_last_error(error);
  if (std::exchange(listing_failure_, error.what()) != error.what())
    log_warning(formatted("cannot look for new steps, so {}: {}", what_serves(), error.message()));
}

void StepChoice::queue(std::vector<Candidate> found) {
  if (!std::exchange(listing_failure_, "").empty()) set_last_error({});
  if (!pinned_) {
    std::set<std::string> commits;
    for (const Candidate& candidate : found) commits.insert(candidate.entry.commit_name());
    if (!number_)
      std::erase_if(refusals_, [&](const auto& it) { return !commits.contains(it.first); });
    if (read_ && !commits.contains(read_->entry.commit_name())) read_.reset();
    first_choice_ = found.empty() ? "" : found[0].entry.commit_name();
  }
  for (Candidate& candidate : found) {
    const std::string commit = candidate.entry.commit_name();
    const auto refusal = refusals_.find(commit);
    const bool rests = trigger_ == Trigger::kPoll && refusal != refusals_.end() &&
                       looks_ < refusal->second.next_try;
    if (pinned_ || !(rests || passed_over_.contains(commit)))
      untried_.push_back(std::move(candidate));
  }
}

const Candidate* StepChoice::next() {
  const std::scoped_lock lock(lock_);
  const Candidate* const candidate = first_to_read();
  is_reading_ = candidate != nullptr;
  is_reading_ ? read_.reset() : untried_.clear();
  return candidate;
}

const Candidate* StepChoice::first_to_read() {
  for (; !untried_.empty(); untried_.pop_front()) {
    const Step& step = untried_.front().entry;
    const std::string commit = step.commit_name();
    if (pinned_ && pinned_->commit != commit) continue;
    if (step.failure) {
      refuse(name_of(untried_.front()),
             {step.failure->kind(), std::string(step.failure->message())});
      continue;
    }
    const bool is_there = has_read(commit) || (!pinned_ && holds_served_ && served_ &&
                                               served_->commit_name() == commit);
    return is_there ? nullptr : &untried_.front();
  }
  return nullptr;
}

void StepChoice::note_opened(const Summary& summary) {
  const std::scoped_lock lock(lock_);
  untried_.at(0).entry.summary = summary;
}

void StepChoice::finish(const std::exception_ptr& failure, std::vector<std::string> unused) {
  const std::scoped_lock lock(lock_);
  is_reading_ = false;
  Candidate candidate = std::move(untried_.at(0));
  untried_.pop_front();
  if (!failure) {
    refusals_.erase(candidate.entry.commit_name());
    read_ = std::move(candidate);
    unused_ = std::move(unused);
    return untried_.clear();
  }
  const Failure cause = Failure::of([&] { std::rethrow_exception(failure); }).value();
  if (cause.kind == ErrorKind::kCancelled) std::rethrow_exception(failure);
  refuse(name_of(candidate), cause);
  // The run has moved on, and the steps before this one are no reason to go back.
  if (means_pruned(cause.kind)) untried_.clear();
}

void StepChoice::put_off(const CheckpointError& error) {
  const std::string commit = current().entry.commit_name();
  finish(std::make_exception_ptr(error));
  const std::scoped_lock lock(lock_);
  refusals_[commit] = {};
  untried_.clear();
}

// The failure may pass, as when a copy is still arriving, so the step is tried again.
void StepChoice::refuse(const StepName& step, const Failure& failure) {
  // The model that was partly written is not the one that is served. An error that has been through
  // Python has its advice only as text.
  std::string cause = failure.message();
  if (const std::string advice = formatted(". {}", kPartlyWritten); cause.ends_with(advice))
    cause.resize(cause.size() - advice.size());
  if (passed_over_.empty()) {
    set_last_error(
        CheckpointError(formatted("passed over {}: {}", quote(step.path), cause), failure.kind));
    complaint_ = {failure.kind, number_
                                    ? formatted("{} cannot be served: {}", quote(step.path), cause)
                                    : formatted("no step of {} can be served. The first choice: {}",
                                                run_.quoted(), cause)};
  }
  passed_over_.insert(step.commit);
  if (pinned_ && pinned_->commit == step.commit) pinned_.reset();
  if (has_read(step.commit)) read_.reset();
  std::erase_if(rejections_, [&](const Rejection& it) { return it.step.commit == step.commit; });
  if (group_) rejections_.push_back({step, {failure.kind, std::string(cause)}});
  const auto [known, is_new] = refusals_.try_emplace(step.commit);
  Refusal& refusal = known->second;
  constexpr int64_t kLongestPause = 1024;
  refusal.pause = std::min(2 * refusal.pause, kLongestPause);
  refusal.next_try = looks_ + refusal.pause;
  if (is_new)
    log_warning(formatted("passing over {}, so {}: {}", quote(step.path), what_serves(), cause));
}

Verdict StepChoice::agree(const Take& take) {
  const std::scoped_lock lock(lock_);
  if (trigger_ == Trigger::kPoll && (group_ || waits_for_caller_)) return Verdict::kStay;
  const bool must_find = number_ || trigger_ == Trigger::kStart;
  const Ballot result =
      vote(number_ ? formatted("refresh to step {}", *number_) : "refresh", /*is_searching=*/true);
  if (result.has_read_it) return switch_to_read(take), Verdict::kSwitch;
  const bool was_pruned = trigger_ == Trigger::kStart && !number_ && result.complaint &&
                          means_pruned(result.complaint->kind);
  const bool has_news = result.wish || !result.rejections.empty();
  if ((has_news || was_pruned) && --rounds_left_ > 0) {
    if (!has_news) complaint_.reset(), passed_over_.clear();
    return Verdict::kAgain;
  }
  if (must_find && result.complaint) result.complaint->raise();
  return Verdict::kStay;
}

bool StepChoice::switch_if_read(const Take& take) {
  const std::scoped_lock lock(lock_);
  if (!vote("refresh to what has been read", /*is_searching=*/false).has_read_it) return false;
  switch_to_read(take);
  return true;
}

Ballot StepChoice::vote(const std::string& topic, bool is_searching) {
  Ballot own{.has_read_it = read_.has_value(), .rejections = std::exchange(rejections_, {})};
  if (read_) own.unused = unused_;
  if (read_ || is_reading_) own.wish = name_of(read_ ? *read_ : untried_.at(0));
  if (pinned_ && !has_read(pinned_->commit)) own.wish = pinned_, own.has_read_it = false;
  if (is_searching) own.complaint = complaint_;
  Tally tally;
  Ballot result = Ballot::of(
      round(topic, {.offer = [&] { return own.to_value(); },
                    .take = [&](int rank, const Value& it) { tally.add(rank, Ballot::of(it)); },
                    .decide = [&] { return tally.result().to_value(); }}));
  if (result.has_read_it) return result;
  for (const auto& [step, failure, rank] : result.rejections) {
    const auto is_it = [&](const Rejection& it) { return it.step.commit == step.commit; };
    if (std::ranges::any_of(own.rejections, is_it)) continue;
    const std::string place = rank < 0 ? "" : formatted("on rank {}: ", rank);
    refuse(step, {failure.kind, place + failure.cause, failure.advice});
  }
  rejections_.clear();
  pinned_ = result.wish;
  return result;
}

void StepChoice::switch_to_read(const Take& take) {
  const Candidate candidate = std::exchange(read_, std::nullopt).value();
  if (candidate.entry.commit_name() == first_choice_) set_last_error({});
  served_ = candidate.entry;
  holds_served_ = true;
  pinned_.reset();
  take(candidate);
  log_info("serving " + candidate.location.path());
}

bool StepChoice::all_want(bool wants) {
  const std::scoped_lock lock(lock_);
  bool all = true;
  return round("wait", {.offer = [&] { return Value(wants); },
                        .take = [&](int, const Value& one) { all &= one.as_bool(); },
                        .decide = [&] { return Value(all); }})
      .as_bool();
}

// A round that fails takes its operation with it.
Value StepChoice::round(const std::string& topic, const Exchange<Value, Value>& steps) {
  GroupOperation rounds =
      rounds_ ? *std::exchange(rounds_, std::nullopt) : GroupOperation(group_, topic, timeout_);
  rounds.set_topic(topic);
  Value result = rounds.exchange(Round::kRecurring, steps);
  rounds_ = std::move(rounds);
  return result;
}

bool StepChoice::waits_for_caller() {
  const std::scoped_lock lock(lock_);
  return waits_for_caller_;
}

void StepChoice::close() {
  const std::scoped_lock lock(lock_);
  if (rounds_) std::exchange(rounds_, std::nullopt)->finish();
}

void StepChoice::hold() {
  const std::scoped_lock lock(lock_);
  if (!read_) {
    complaint_.value_or(Failure{ErrorKind::kNotFound, run_.quoted() + " has no step to serve"})
        .raise();
  }
  pinned_ = name_of(*read_);
}

// Nothing tells whether another program has rewritten its files.
void StepChoice::forget_served() {
  const std::scoped_lock lock(lock_);
  holds_served_ = false;
  if (read_ && read_->entry.standing == Standing::kForeign) read_.reset();
}

void StepChoice::forget_read() {
  const std::scoped_lock lock(lock_);
  read_.reset();
}

std::optional<CheckpointError> StepChoice::last_error() const {
  const std::scoped_lock lock(error_mutex_);
  return last_error_;
}

void StepChoice::set_last_error(std::optional<CheckpointError> error) {
  const std::scoped_lock lock(error_mutex_);
  last_error_ = std::move(error);
}

std::string StepChoice::what_serves() const {
  return served_ ? served_->position.to_string() + " goes on serving" : "no step serves yet";
}

}  // namespace torchcairn
