// A run's directory, as its manifests describe it.
#pragma once

#include "format/summary.h"
#include "storage/location.h"
#include "torchcairn/errors.h"
#include "torchcairn/manager_options.h"

namespace torchcairn {

// How far a run has come. A recovery point lies after the step before its epoch.
struct Position {
  int64_t step = 0;
  std::optional<Recovery> recovery{};

  // "120" or "recovery-3-450".
  std::string directory_name() const;
  static std::optional<Position> of_directory(std::string_view name);
  // "step 120" or "epoch 3, batch 450".
  std::string to_string() const;

  auto operator<=>(const Position&) const = default;
};

// "120/<save id>". A copy of a checkpoint under another name is another commit.
std::string commit_name(const Position& position, const std::string& save_id);

struct HistoryEntry {
  Position position;
  bool readable = false;
  // Why it is not, unless its manifest is damaged. That is for good; this may pass.
  std::optional<CheckpointError> failure{};
  bool superseded = false;
  bool contested = false;  // Some record has it superseded, though a later one may not.
  Summary summary{};
  StepRecord record{};
  bool is_alone = false;  // A listing has shown that no other save has files beside it.

  std::string commit_name() const { return torchcairn::commit_name(position, summary.save_id); }
  // Whether it counts for latest and best.
  bool counts() const { return readable && !superseded; }
  // Nothing if it is missing or NaN.
  std::optional<double> metric(const std::string& name) const;
};

// Nothing if the directory has no manifest.
std::optional<HistoryEntry> read_history_entry(const Location& directory, const Position& position);

struct Ranking {
  std::string metric;  // Empty if there is none.
  MetricMode mode = MetricMode::kMin;
};

class History {
 public:
  // Throws if the listing or any manifest cannot be read for another reason than damage: any one of
  // them might be the latest, or record a rollback.
  static History scan(const Location& directory);
  // For listing: such manifests are entries with a `failure`. Nothing may be ranked while any is.
  static History survey(const Location& directory);
  // Empty if `location` is a checkpoint, a file or nothing.
  static History survey_if_run(const Location& location);
  // Of checkpoints that no manager has made, in the order given.
  static History of(std::vector<HistoryEntry> entries);
  // Null if all manifests were read, or found damaged.
  const HistoryEntry* first_failed() const;

  // By position, whoever made them.
  const std::vector<HistoryEntry>& entries() const { return entries_; }
  const HistoryEntry* find(const Position& position) const;
  // Another scan, which reads only what is new and the furthest checkpoints, so that a save does
  // not cost a request for every step that is kept. It returns the positions of those that it read.
  std::vector<Position> refresh(const Location& directory);
  // The same, but it trusts what it knows only where the names of a step's files bear that out.
  void revalidate(const Location& directory);
  // As if `entry` were committed.
  void add(HistoryEntry entry);
  // So that the next scan reads them again.
  void forget(std::span<const HistoryEntry> entries);

  // Of those that count. latest() may be a recovery checkpoint.
  const HistoryEntry* latest() const;
  std::optional<int64_t> latest_step() const;
  std::vector<int64_t> steps() const;
  // Fills in what is left out from the furthest checkpoint that has it.
  Ranking ranking(const std::string& metric, std::optional<MetricMode> mode) const;
  const HistoryEntry* best(const Ranking& ranking) const;
  // Best first. Of equals the earlier wins, and steps without the metric follow, newest first.
  std::vector<const HistoryEntry*> ranked_steps(const Ranking& ranking) const;

  // What a resume tries, furthest first. A damaged manifest is tried in its place, so
  // that it is not passed over in silence.
  std::vector<Position> resume_order() const;

  // What the run stands for when it is read as one checkpoint: its latest step, or else its latest
  // recovery point. That may be a damaged one. Throws as scan() does.
  std::optional<Position> to_read() const;

  // What retention lets go.
  std::vector<const HistoryEntry*> expired(const ManagerOptions& options) const;

 private:
  std::vector<Position> update(const Location& directory, const std::vector<std::string>& names,
                               const std::function<bool(HistoryEntry&)>& is_current);
  void check_all_read() const;
  std::vector<const HistoryEntry*> counting_steps() const;

  std::vector<HistoryEntry> entries_;
};

}  // namespace torchcairn
