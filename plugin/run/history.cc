#include "run/history.h"

#include <deque>
#include <ranges>
#include <regex>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/language.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/receipts.h"
#include "storage/stale_caches.h"

namespace torchcairn {
namespace {

// Another writer continues or replaces one of the furthest checkpoints.
constexpr size_t kAlwaysReadAgain = 32;
constexpr size_t kAlwaysRequestedAgain = 2;  // From an object store.
// After a rollback it replaces one of the next, and may die before the record says so.
constexpr size_t kSupersededReadAgain = 4;

// What the names in a step's directory say.
struct StepFiles {
  std::set<std::string> save_ids;
  std::vector<Receipt> receipts;
  bool has_manifest = false;

  void add(std::string_view name) {
    if (const std::optional<std::string> id = save_id_of(name)) save_ids.insert(*id);
    if (const std::optional<Receipt> receipt = Receipt::named(name)) receipts.push_back(*receipt);
    has_manifest |= name == kManifestName;
  }
  bool are_only_of(const Summary& summary) const {
    return has_manifest && save_ids == std::set{summary.save_id} &&
           receipts == std::vector(summary.revision > 0 ? 1 : 0, receipt_of(summary));
  }
};

// "valLoss" and "logloss" do, but neither "glossary_f1" nor scikit-learn's "neg_log_loss".
bool says_lower_is_better(const std::string& metric) {
  const auto has = [&](const char* pattern) {
    return std::regex_search(metric, std::regex(pattern));
  };
  return has("([Ll]oss|[Ee]rror|[Pp]erplexity)(e?s)?($|[^a-z])|LOSS|ERROR|PERPLEXITY") &&
         !has("(^|[^A-Za-z])[Nn]eg_");
}

// Reads the steps that have one naming's names, but for those that it may take from memory.
class StepReader {
 public:
  StepReader(const Location& directory, std::vector<Step> known,
             std::function<bool(const Step&)> trusts)
      : directory_(directory), known_(std::move(known)), trusts_(std::move(trusts)) {
    by_name_.reserve(known_.size());
    for (Step& step : known_) {
      step.was_read = true;
      if (step.readable) by_name_[step.name] = &step;
    }
  }

  std::vector<Step> read(const std::vector<std::string>& names, const Naming& naming,
                         std::vector<Step>& unfinished) {
    std::vector<Named> unknown;
    std::vector<Named> trusted;
    for (const std::string& name : names) {
      const std::optional<Position> position = naming.position_of(name);
      if (!position) continue;
      Step* earlier = find(name);
      const bool is_trusted = earlier != nullptr && !naming.is_by_time() && trusts_(*earlier);
      if (is_trusted) earlier->was_read = false;
      (is_trusted ? trusted : unknown).emplace_back(*position, name);
    }
    std::vector<Step> fresh = read_each(std::move(unknown), naming);
    // If a step that counted has been replaced or emptied, the whole run may have been.
    const auto was_replaced = [&](const Step& step) {
      const Step* earlier = find(step.name);
      return earlier != nullptr && !earlier->superseded &&
             step.summary.save_id != earlier->summary.save_id;
    };
    const bool doubts_all = std::ranges::any_of(fresh, was_replaced);
    std::vector<Step> steps;
    if (!trusted.empty()) {
      by_name_.clear();
      steps = std::exchange(known_, {});  // A long run's steps stay where they are in memory.
      std::erase_if(steps, std::mem_fn(&Step::was_read));
    }
    if (doubts_all) steps = read_each(std::move(trusted), naming);
    std::ranges::move(fresh, std::back_inserter(steps));

    std::ranges::copy_if(steps, std::back_inserter(unfinished),
                         [](const Step& it) { return it.standing == Standing::kUnfinished; });
    std::erase_if(steps, [](const Step& it) { return it.standing < Standing::kForeign; });
    const auto order = [&](const Step& it) {
      return std::tuple<double, const Position&, const std::string&>(
          naming.is_by_time() ? it.summary.time : 0, it.position, it.name);
    };
    if (!std::ranges::is_sorted(steps, {}, order)) std::ranges::sort(steps, {}, order);
    return steps;
  }

 private:
  using Named = std::pair<Position, std::string_view>;

  Step* find(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second;
  }

  std::vector<Step> read_each(std::vector<Named> named, const Naming& naming) const {
    std::ranges::sort(named);
    std::vector<Step> steps(named.size());
    parallel_for(named.size(), directory_.requests_at_once(), [&](size_t job, size_t) {
      steps[job] = read_step(directory_, std::string(named[job].second), naming);
    });
    return steps;
  }

  const Location& directory_;
  std::vector<Step> known_;
  std::function<bool(const Step&)> trusts_;
  std::unordered_map<std::string_view, Step*> by_name_;
};

}  // namespace

bool Ranking::maximizes() const {
  if (mode || metric.empty()) return mode == MetricMode::kMax;
  throw InvalidArgumentError(
      formatted("nothing says whether a higher or a lower {} is better. Pass {}", quote(metric),
                spelt("mode='max' or mode='min'", ".mode = MetricMode::kMax or kMin")));
}

History History::scan(const Location& directory, std::optional<Naming> naming) {
  History history = survey(directory, std::move(naming));
  history.check_all_read();
  return history;
}

History History::survey(const Location& directory, std::optional<Naming> naming) {
  History history(std::move(naming));
  const std::vector<std::string> names = directory.fs().names(directory.path());
  history.read_record(directory, names);
  history.read_steps(directory, names, {});
  return history;
}

void History::clear_stale_caches(const Location& directory, std::optional<Naming> naming) {
  if (!refresh_listing(directory)) return;
  const History found = survey(directory, std::move(naming));
  for (const Step& step : found.unfinished()) refresh_listing(directory / step.name);
}

History History::of(std::vector<Step> steps) {
  History history;
  history.steps_ = std::move(steps);
  return history;
}

// By the record as it is now: the furthest `counting` steps that are still there, and the next few
// that a rollback has left behind.
std::set<std::string> History::likeliest_to_change(const std::vector<std::string>& names,
                                                   size_t counting) const {
  const std::unordered_set<std::string_view> listed(names.begin(), names.end(), names.size());
  std::set<std::string> likeliest;
  std::deque<std::string> ahead;
  for (const Step& step : std::views::reverse(steps_)) {
    if (likeliest.size() == counting) break;
    if (!listed.contains(step.name)) continue;
    if (!step.superseded && record_.find(step) == nullptr) {
      likeliest.insert(step.name);
    } else if (likeliest.empty()) {
      ahead.push_front(step.name);
    }
  }
  ahead.resize(std::min(ahead.size(), kSupersededReadAgain));
  likeliest.insert(ahead.begin(), ahead.end());
  return likeliest;
}

void History::refresh(const Location& directory) {
  const std::vector<std::string> names = directory.fs().names(directory.path());
  read_record(directory, names);
  const std::set<std::string> again = likeliest_to_change(
      names, directory.is_on_object_store() ? kAlwaysRequestedAgain : kAlwaysReadAgain);
  read_steps(directory, names, [&](const Step& it) { return !again.contains(it.name); });
  check_all_read();
}

bool History::has_few_files() const {
  constexpr uint64_t kMostBytes = uint64_t{50} << 30U;
  return !steps_.empty() && steps_.back().summary.world_size <= 16 &&
         steps_.back().summary.tensor_bytes <= kMostBytes;
}

void History::revalidate(const Location& directory) {
  const auto files = has_few_files() ? directory.fs().files_below(directory.path()) : std::nullopt;
  if (!files) {
    *this = scan(directory, given_);
    return;
  }
  std::map<std::string, StepFiles> by_step;
  for (const std::string& file : *files) {
    const std::vector<std::string_view> parts = split(file, '/');
    StepFiles& own = by_step[std::string(parts[0])];
    if (parts.size() > 1) own.add(parts[1]);
  }
  const auto keys = std::views::keys(by_step);
  const std::vector<std::string> names(keys.begin(), keys.end());
  const auto is_alone = [&](const Step& step) {
    return by_step[step.name].are_only_of(step.summary);
  };
  read_record(directory, names);
  const std::set<std::string> again = likeliest_to_change(names, 1);
  read_steps(directory, names,
             [&](const Step& it) { return !again.contains(it.name) && is_alone(it); });
  for (Step& step : steps_) step.is_alone = is_alone(step);
  check_all_read();
}

void History::read_record(const Location& directory, const std::vector<std::string>& names) {
  failure_.reset();
  try {
    record_ = read_run_record(directory, names);
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError& error) {
    failure_ = error;
  }
}

void History::read_steps(const Location& directory, const std::vector<std::string>& names,
                         const Trust& trusts) {
  // The record drops a superseded step once that has been replaced.
  StepReader reader(directory, std::exchange(steps_, {}), [&](const Step& step) {
    return trusts(step) && (!step.superseded || record_.find(step) != nullptr);
  });
  unfinished_.clear();
  naming_ = given_.value_or(Naming());
  steps_ = reader.read(names, naming_, unfinished_);
  std::vector<std::pair<Naming, std::vector<Step>>> fitting;
  other_namings_ = given_ ? std::vector<Naming>() : Naming::guesses_for(names);
  for (const Naming& guess :
       steps_.empty() ? std::exchange(other_namings_, {}) : std::vector<Naming>()) {
    std::vector<Step> steps = reader.read(names, guess, unfinished_);
    // A copy changes the times of other programs' files.
    const bool has_order =
        !guess.is_by_time() || std::ranges::count(steps, Standing::kCommitted, &Step::standing) > 0;
    if (!steps.empty() && has_order) fitting.emplace_back(guess, std::move(steps));
  }
  if (fitting.size() == 1) std::tie(naming_, steps_) = std::move(fitting[0]);

  mark_superseded(directory, record_, steps_);
  mark_diverged(steps_);
  for (const Step& step : steps_) {
    if (!step.failure || failure_) continue;
    failure_.emplace(formatted("the run's order is unknown while {} cannot be read: {}",
                               step.to_string(), step.failure->message()),
                     step.failure->kind());
  }
}

std::vector<Step> History::steps_named_otherwise(const Location& directory) const {
  std::vector<Step> found;
  for (const Naming& naming : other_namings_) {
    const History other = survey(directory, naming);
    std::ranges::copy_if(other.entries(), std::back_inserter(found), [](const Step& it) {
      return it.readable && it.is_numbered && !Position::of_directory(it.name);
    });
  }
  std::ranges::stable_sort(found, {}, &Step::position);
  return found;
}

void History::keep_to(const Naming& naming) {
  if (naming_.is_guess()) steps_.clear();
  given_ = naming_ = naming;
}

void History::check_all_read() const {
  if (failure_) throw_error(failure_->kind(), std::string(failure_->message()));
}

// A recovery point is known by its epoch and batch alone.
const Step* History::find(const Position& position) const {
  for (const Step& step : std::views::reverse(steps_)) {
    if (step.position.recovery == position.recovery &&
        (position.recovery || step.position == position))
      return &step;
  }
  return nullptr;
}

const Step* History::latest() const {
  const auto found = std::ranges::find_if(steps_.rbegin(), steps_.rend(), &Step::counts);
  return found == steps_.rend() ? nullptr : &*found;
}

std::optional<int64_t> History::latest_step() const {
  const std::vector<int64_t> all = steps();
  return all.empty() ? std::nullopt : std::optional(all.back());
}

std::vector<int64_t> History::steps() const {
  std::vector<int64_t> numbers;
  for (const Step& step : steps_) {
    if (step.counts() && !step.position.recovery) numbers.push_back(step.position.step);
  }
  return numbers;
}

Ranking History::ranking(const std::string& metric, std::optional<MetricMode> mode) const {
  for (const Step& step : std::views::reverse(steps_)) {
    const StepRecord& own = step.record;
    if (!step.counts() || own.metric.empty() || !(metric.empty() || metric == own.metric)) continue;
    return {own.metric, mode.value_or(own.maximize ? MetricMode::kMax : MetricMode::kMin)};
  }
  return {metric, !mode && says_lower_is_better(metric) ? MetricMode::kMin : mode};
}

std::vector<const Step*> History::ranked_steps(const Ranking& ranking) const {
  const std::string& metric = ranking.metric;
  const double sign = ranking.maximizes() ? -1 : 1;
  std::vector<const Step*> ranked;
  for (const Step& step : steps_) {
    if (step.counts() && !step.position.recovery && !step.diverged) ranked.push_back(&step);
  }
  const auto unranked = std::ranges::stable_partition(
      ranked, [&](const Step* step) { return step->metric(metric).has_value(); });
  std::ranges::reverse(unranked);
  std::ranges::stable_sort(ranked.begin(), unranked.begin(), {}, [&](const Step* step) {
    return step->metric(metric).value_or(0) * sign;
  });
  return ranked;
}

const Step* History::best(const Ranking& ranking) const {
  const auto has_metric = [&](const Step& step) { return step.metric(ranking.metric).has_value(); };
  if (std::ranges::none_of(steps_, has_metric)) return nullptr;
  const std::vector<const Step*> ranked = ranked_steps(ranking);
  return ranked.empty() || !has_metric(*ranked[0]) ? nullptr : ranked[0];
}

const Step* History::to_read() const {
  check_all_read();
  const Step* recovery = nullptr;
  for (const Step& step : std::views::reverse(steps_)) {
    if (step.superseded) continue;
    if (!step.position.recovery) return &step;
    if (recovery == nullptr) recovery = &step;
  }
  return recovery;
}

}  // namespace torchcairn
