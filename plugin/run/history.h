// A run's directory at one moment. Everything that lists a run does it through this.
#pragma once

#include <set>

#include "run/lineage.h"
#include "torchcairn/manager_options.h"

namespace torchcairn {

struct Ranking {
  std::string metric;  // Empty if there is none.
  std::optional<MetricMode> mode{};

  // Throws InvalidArgumentError if there is a metric, and nothing says which way is better.
  bool maximizes() const;
};

class History {
 public:
  // There are no steps before a look. Without a naming, each look takes a manager's names, or if
  // no step has one, the one guessed naming that fits.
  History() = default;
  explicit History(std::optional<Naming> naming) : given_(std::move(naming)) {}

  // Throws if the listing, the record or a manifest cannot be read, unless that manifest is
  // damaged: any of them might be the latest.
  static History scan(const Location& directory, std::optional<Naming> naming = {});
  // For listing: such a failure goes to failure(). Nothing may be ranked while there is one.
  static History survey(const Location& directory, std::optional<Naming> naming = {});
  // Before a writer scans to choose where it goes on from. On a network mount it clears the caches
  // that may hide a step.
  static void clear_stale_caches(const Location& directory, std::optional<Naming> naming = {});
  // Of a manager's steps, in order, as if they had been scanned.
  static History of(std::vector<Step> steps);

  // Another scan, which reads only what is new and the furthest checkpoints, so that a save does
  // not cost a request for every step that is kept.
  void refresh(const Location& directory);
  // The same, but it trusts what it knows only where the names of a step's files bear that out.
  void revalidate(const Location& directory);
  // Whether listing all its files takes fewer requests than reading each manifest.
  bool has_few_files() const;
  // So that the next scan reads them again.
  void forget(const std::function<bool(const Step&)>& is_stale) { std::erase_if(steps_, is_stale); }
  // From now on only names of this naming are steps.
  void keep_to(const Naming& naming);

  const Naming& naming() const { return naming_; }
  const RunRecord& record() const { return record_; }
  const std::optional<CheckpointError>& failure() const { return failure_; }
  // The committed and the foreign ones, oldest first, whoever made them.
  const std::vector<Step>& entries() const { return steps_; }
  // What has the name of a step, and is none.
  const std::vector<Step>& unfinished() const { return unfinished_; }
  // Reads the sound steps that have names of other guessed namings, beside a manager's own. Oldest
  // first.
  std::vector<Step> steps_named_otherwise(const Location& directory) const;
  // The furthest at that position.
  const Step* find(const Position& position) const;

  // Of the steps that count. latest() may be a recovery checkpoint.
  const Step* latest() const;
  std::optional<int64_t> latest_step() const;
  std::vector<int64_t> steps() const;
  // Fills in what is left out from the furthest checkpoint that has it, or from the metric's name.
  Ranking ranking(const std::string& metric = "", std::optional<MetricMode> mode = {}) const;
  const Step* best(const Ranking& ranking) const;
  // Best first, and none that has diverged. Of equals the earlier wins, and steps without the
  // metric follow, newest first.
  std::vector<const Step*> ranked_steps(const Ranking& ranking) const;

  // What the run stands for when it is read as one checkpoint: its latest step, or else its latest
  // recovery point. That may be a damaged one. Throws as scan() does.
  const Step* to_read() const;

 private:
  using Trust = std::function<bool(const Step&)>;

  void read_record(const Location& directory, const std::vector<std::string>& names);
  void read_steps(const Location& directory, const std::vector<std::string>& names,
                  const Trust& trusts);
  std::set<std::string> likeliest_to_change(const std::vector<std::string>& names,
                                            size_t counting) const;
  void check_all_read() const;

  std::optional<Naming> given_;
  Naming naming_;
  std::vector<Naming> other_namings_;
  RunRecord record_;
  std::vector<Step> steps_;
  std::vector<Step> unfinished_;
  std::optional<CheckpointError> failure_;
};

}  // namespace torchcairn
