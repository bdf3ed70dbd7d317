// A run's directory, as its manifests describe it. There is no other state.
#pragma once

#include "format/summary.h"
#include "storage/location.h"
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

struct HistoryEntry {
  Position position;
  bool readable = false;
  bool superseded = false;
  Summary summary{};
  StepRecord record{};

  // Whether it counts for latest and best.
  bool counts() const { return readable && !superseded; }
  // Nothing if it is missing or NaN.
  std::optional<double> metric(const std::string& name) const;
};

struct Ranking {
  std::string metric;  // Empty if there is none.
  MetricMode mode = MetricMode::kMin;
};

class History {
 public:
  // Takes what it can from `earlier` instead of reading it again, which suits a run's one writer.
  static History scan(const Location& directory, const History* earlier = nullptr);
  // Empty if `location` is a checkpoint, a file or nothing.
  static History scan_if_run(const Location& location);

  // Oldest first: the unreadable, then the others by sequence.
  const std::vector<HistoryEntry>& entries() const { return entries_; }
  const HistoryEntry* find(const Position& position) const;
  void forget(const Position& position);

  // Of those that count. latest() may be a recovery checkpoint.
  const HistoryEntry* latest() const;
  std::optional<int64_t> latest_step() const;
  std::vector<int64_t> steps() const;
  // Fills in what is left out from the latest checkpoint's record.
  Ranking ranking(const std::string& metric, std::optional<MetricMode> mode) const;
  const HistoryEntry* best(const Ranking& ranking) const;

  // What a resume tries, furthest first. A manifest that cannot be read is tried in its place, so
  // that it is not passed over in silence.
  std::vector<Position> resume_order() const;

  // What the run stands for when it is read as one checkpoint: its latest step, or else its latest
  // recovery point. That may be one that cannot be read.
  std::optional<Position> to_read() const;

  // What retention lets go.
  std::vector<const HistoryEntry*> expired(const ManagerOptions& options) const;

 private:
  std::vector<const HistoryEntry*> counting_steps() const;
  // Best first. Of equals the earlier wins, and steps without the metric follow, newest first.
  std::vector<const HistoryEntry*> ranked_steps(const Ranking& ranking) const;

  std::vector<HistoryEntry> entries_;
};

}  // namespace torchcairn
