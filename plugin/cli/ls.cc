#include <algorithm>
#include <set>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/terminal.h"
#include "format/receipts.h"
#include "run/bases.h"
#include "storage/space.h"

namespace torchcairn::cli {
namespace {

constexpr size_t kMostMetricColumns = 6;

class Listing {
 public:
  explicit Listing(const LsOptions& options)
      : directory_(existing_directory(options.run)), history_(survey_loosely(directory_)) {
    if (has_manifest(directory_)) {
      throw InvalidArgumentError(directory_.quoted() +
                                 " is one checkpoint, not a run. Use torchcairn show");
    }
    for (const Step& step : history_.entries()) {
      (step.standing == Standing::kCommitted ? steps_ : others_).push_back(&step);
      for (const auto& [name, number] : step.record.metrics) metric_names_.insert(name);
    }
    for (const Step& step : history_.unfinished()) others_.push_back(&step);
    if (!history_.naming().is_selective()) others_.clear();
    if (const std::optional<CheckpointError>& failure = history_.failure()) {
      complain(formatted("the latest and the best are unknown: {}", failure->message()));
      return;
    }
    for (const Step* step : steps_) {
      if (step->counts()) latest_ = step;
      if (step->counts() && !step->position.recovery) latest_step_ = step->position.step;
    }
    choose_best(options);
  }

  Json to_json() const {
    Json::array_t steps;
    for (const Step* step : steps_) {
      const Step& entry = *step;
      const std::optional<Recovery>& point = entry.position.recovery;
      steps.push_back(
          {{"step", entry.position.step},
           {"path", path_of(&entry)},
           {"recovery", point ? Json{{"epoch", point->epoch}, {"batch", point->batch}} : Json()},
           {"readable", entry.readable},
           {"superseded", entry.superseded},
           {"trimmed", entry.summary.trimmed},
           {"diverged", entry.diverged}});
      Summary summary = entry.summary;
      summary.record = entry.record;
      if (entry.readable) steps.back().update(summary_json(summary));
    }
    Json::array_t others;
    for (const Step* other : others_)
      others.push_back({{"path", path_of(other)}, {"standing", standing_name(other->standing)}});
    return {{"path", directory_.path()},
            {"latest", path_of(latest_)},
            {"latest_step", or_null(latest_step_)},
            {"best", path_of(best_)},
            {"best_step", best_ == nullptr ? Json() : Json(best_->position.step)},
            {"metric", ranking_.metric.empty() ? Json() : Json(ranking_.metric)},
            {"mode", ranking_.mode == MetricMode::kMax ? "max" : "min"},
            {"stored_bytes", stored_bytes()},
            {"steps", std::move(steps)},
            {"others", std::move(others)}};
  }

  std::string to_string() const {
    if (steps_.empty()) return directory_.quoted() + " holds no steps" + others_text() + "\n";
    const std::vector<std::string> metrics = metric_columns();
    Table table("rlr" + std::string(metrics.size(), 'r') + "l");
    std::vector<std::string> header = {"step", "saved", "size"};
    header.insert(header.end(), metrics.begin(), metrics.end());
    table.add(std::move(header));
    for (const Step* step : steps_) table.add(row(*step, metrics));
    const size_t hidden = metric_names_.size() - metrics.size();
    std::string total =
        formatted("{}, {}", count_text(steps_.size(), "checkpoint"), size_text(stored_bytes()));
    if (hidden > 0) total += ". --json lists " + count_text(hidden, "more metric");
    return table.to_string() + total + others_text() + "\n";
  }

 private:
  uint64_t stored_bytes() const {
    std::vector<std::string> names;
    for (const Step* step : steps_) names.push_back(step->name);
    for (const Step* step : others_) names.push_back(step->name);
    return space_taken(directory_, names);
  }

  std::string others_text() const {
    std::string text;
    for (const Step* other : others_) {
      text += formatted("\n{} is {}", printable(other->name),
                        other->standing == Standing::kForeign ? "another program's" : "unfinished");
    }
    return text;
  }

  void choose_best(const LsOptions& options) {
    const MetricMode named = options.mode == "max" ? MetricMode::kMax : MetricMode::kMin;
    ranking_ = history_.ranking(options.metric,
                                options.mode.empty() ? std::nullopt : std::optional(named));
    best_ = history_.best(ranking_);
    if (!options.metric.empty() && !metric_names_.contains(ranking_.metric)) {
      std::vector<std::string> names;
      for (const std::string& name : metric_names_) names.push_back(quote(name));
      throw NotFoundError(formatted("no step of {} has the metric {}. They have {}",
                                    directory_.quoted(), quote(ranking_.metric),
                                    join_first(names, 10)));
    }
  }

  Json path_of(const Step* entry) const {
    return entry == nullptr ? Json() : Json((directory_ / entry->name).path());
  }

  std::vector<std::string> metric_columns() const {
    std::vector<std::string> names(metric_names_.begin(), metric_names_.end());
    std::ranges::stable_partition(names,
                                  [&](const std::string& name) { return name == ranking_.metric; });
    names.resize(std::min(names.size(), kMostMetricColumns));
    return names;
  }

  std::vector<std::string> row(const Step& entry, const std::vector<std::string>& metrics) const {
    std::vector<std::string> cells = {
        printable(entry.name), time_text(entry.summary.time),
        entry.readable ? size_text(entry.summary.stored_bytes()) : ""};
    for (const std::string& name : metrics) {
      const auto found = entry.record.metrics.find(name);
      cells.push_back(found == entry.record.metrics.end() ? ""
                                                          : formatted("{:.6g}", found->second));
    }
    std::vector<std::string> notes;
    if (&entry == latest_) notes.emplace_back("latest");
    if (&entry == best_) notes.emplace_back("best");
    if (entry.superseded) notes.emplace_back("superseded");
    if (entry.diverged) notes.emplace_back("diverged");
    if (entry.summary.delta) notes.push_back(delta_text(entry.summary));
    if (bases_.is_broken(entry)) notes.emplace_back("unreadable: a base is gone");
    if (!entry.summary.trimmed.empty())
      notes.push_back("without " + printable(join_first(entry.summary.trimmed, 2)));
    if (!entry.readable) notes.emplace_back("unreadable: see torchcairn verify");
    cells.push_back(join(notes, ", "));
    return cells;
  }

  Location directory_;
  History history_;
  Bases bases_{history_.entries()};
  std::vector<const Step*> steps_;
  std::vector<const Step*> others_;  // Unfinished, or another program's.
  std::set<std::string> metric_names_;
  Ranking ranking_;
  const Step* latest_ = nullptr;
  std::optional<int64_t> latest_step_;
  const Step* best_ = nullptr;
};

}  // namespace

ExitCode ls(const LsOptions& options, const Common& common) {
  const Listing listing(options);
  if (common.json) {
    print_json(listing.to_json());
  } else {
    print(listing.to_string());
  }
  return ExitCode::kSuccess;
}

}  // namespace torchcairn::cli
