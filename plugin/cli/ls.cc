#include <algorithm>
#include <set>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/terminal.h"
#include "format/names.h"
#include "manager/series.h"

namespace torchcairn::cli {
namespace {

constexpr size_t kMostMetricColumns = 6;

// A checkpoint that no manager has made may say in its metadata what a manager would record.
HistoryEntry as_step(const SeriesEntry& found) {
  HistoryEntry entry{.position = {found.number.value_or(0)}, .readable = found.summary.has_value()};
  entry.summary = found.summary.value_or(Summary());
  const auto field = [&](std::string_view name, Value::Kind kind) -> const Value* {
    const Value* value =
        entry.summary.metadata.is_dict() ? entry.summary.metadata.find(name) : nullptr;
    return value != nullptr && value->kind() == kind ? value : nullptr;
  };
  StepRecord& record = entry.record;
  if (const Value* step = field("step", Value::Kind::kInt)) entry.position.step = step->as_int();
  if (const Value* metric = field("metric", Value::Kind::kString))
    record.metric = metric->as_string();
  if (const Value* mode = field("mode", Value::Kind::kString))
    record.maximize = mode->as_string() == "max";
  if (const Value* metrics = field("metrics", Value::Kind::kList);
      metrics != nullptr && metrics->is_dict()) {
    const Value::List& pairs = metrics->as_list();
    for (size_t i = 0; i + 1 < pairs.size(); i += 2) {
      if (pairs[i].kind() == Value::Kind::kString && pairs[i + 1].kind() == Value::Kind::kDouble)
        record.metrics[pairs[i].as_string()] = pairs[i + 1].as_double();
    }
  }
  entry.summary.record = record;
  return entry;
}

class Listing {
 public:
  explicit Listing(const LsOptions& options)
      : directory_(existing_directory(options.run)), history_(History::survey(directory_)) {
    if (history_.entries().empty() && (directory_ / kManifestName).stat()) {
      throw InvalidArgumentError(directory_.quoted() +
                                 " is one checkpoint, not a run. Use torchcairn show");
    }
    if (history_.entries().empty()) list_series();
    for (const HistoryEntry& entry : history_.entries()) {
      for (const auto& [name, number] : entry.record.metrics) metric_names_.insert(name);
    }
    if (const HistoryEntry* failed = history_.first_failed()) {
      complain(formatted("the latest and the best are unknown: {}", failed->failure->message()));
      return;
    }
    latest_ = history_.latest();
    latest_step_ = history_.latest_step();
    choose_best(options);
  }

  Json to_json() const {
    Json::array_t steps;
    for (const HistoryEntry& entry : history_.entries()) {
      const std::optional<Recovery>& point = entry.position.recovery;
      steps.push_back(
          {{"step", entry.position.step},
           {"path", path_of(&entry)},
           {"recovery", point ? Json{{"epoch", point->epoch}, {"batch", point->batch}} : Json()},
           {"readable", entry.readable},
           {"superseded", entry.superseded}});
      if (entry.readable) steps.back().update(summary_json(entry.summary));
    }
    Json::array_t others;
    for (const SeriesEntry& other : others_) {
      others.push_back({{"path", (directory_ / other.name).path()},
                        {"standing", standing_name(other.standing)}});
    }
    return {{"path", directory_.path()},
            {"latest", path_of(latest_)},
            {"latest_step", or_null(latest_step_)},
            {"best", path_of(best_)},
            {"best_step", best_ == nullptr ? Json() : Json(best_->position.step)},
            {"metric", ranking_.metric.empty() ? Json() : Json(ranking_.metric)},
            {"mode", ranking_.mode == MetricMode::kMin ? "min" : "max"},
            {"steps", std::move(steps)},
            {"others", std::move(others)}};
  }

  std::string to_string() const {
    if (history_.entries().empty()) return directory_.quoted() + " holds no steps\n";
    const std::vector<std::string> metrics = metric_columns();
    Table table("rlr" + std::string(metrics.size(), 'r') + "l");
    std::vector<std::string> header = {"step", "saved", "size"};
    header.insert(header.end(), metrics.begin(), metrics.end());
    table.add(std::move(header));
    uint64_t bytes = 0;
    for (const HistoryEntry& entry : history_.entries()) {
      table.add(row(entry, metrics));
      bytes += entry.summary.tensor_bytes;
    }
    const size_t hidden = metric_names_.size() - metrics.size();
    std::string total =
        formatted("{}, {}", count_text(history_.entries().size(), "checkpoint"), size_text(bytes));
    if (hidden > 0) total += ". --json lists " + count_text(hidden, "more metric");
    for (const SeriesEntry& other : others_) {
      total += formatted("\n{} is {}", printable(other.name),
                         other.standing == Standing::kForeign ? "another program's" : "unfinished");
    }
    return table.to_string() + total + "\n";
  }

 private:
  void list_series() {
    const std::optional<Series> series = Series::guess(directory_);
    if (!series) return;
    std::vector<HistoryEntry> steps;
    for (SeriesEntry& entry : series->entries()) {
      if (entry.standing == Standing::kCommitted) {
        steps.push_back(as_step(entry));
        names_.push_back(std::move(entry.name));
      } else if (series->is_selective()) {
        others_.push_back(std::move(entry));
      }
    }
    history_ = History::of(std::move(steps));
  }

  std::string name_of(const HistoryEntry& entry) const {
    return names_.empty() ? entry.position.directory_name()
                          : names_[&entry - history_.entries().data()];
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

  Json path_of(const HistoryEntry* entry) const {
    return entry == nullptr ? Json() : Json((directory_ / name_of(*entry)).path());
  }

  std::vector<std::string> metric_columns() const {
    std::vector<std::string> names(metric_names_.begin(), metric_names_.end());
    std::ranges::stable_partition(names,
                                  [&](const std::string& name) { return name == ranking_.metric; });
    names.resize(std::min(names.size(), kMostMetricColumns));
    return names;
  }

  std::vector<std::string> row(const HistoryEntry& entry,
                               const std::vector<std::string>& metrics) const {
    std::vector<std::string> cells = {printable(name_of(entry)), time_text(entry.summary.time),
                                      entry.readable ? size_text(entry.summary.tensor_bytes) : ""};
    for (const std::string& name : metrics) {
      const auto found = entry.record.metrics.find(name);
      cells.push_back(found == entry.record.metrics.end() ? ""
                                                          : formatted("{:.6g}", found->second));
    }
    std::vector<std::string_view> notes;
    if (&entry == latest_) notes.emplace_back("latest");
    if (&entry == best_) notes.emplace_back("best");
    if (entry.superseded) notes.emplace_back("superseded");
    if (!entry.readable) notes.emplace_back("unreadable: see torchcairn verify");
    cells.push_back(join(notes, ", "));
    return cells;
  }

  Location directory_;
  History history_;
  // For a series: the names of the history's entries, and what else is there.
  std::vector<std::string> names_;
  std::vector<SeriesEntry> others_;
  std::set<std::string> metric_names_;
  Ranking ranking_;
  const HistoryEntry* latest_ = nullptr;
  std::optional<int64_t> latest_step_;
  const HistoryEntry* best_ = nullptr;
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
