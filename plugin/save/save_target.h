// Where a save's files go, and what makes a checkpoint of them.
#pragma once

#include "base/stopwatch.h"
#include "format/commit.h"
#include "format/exposure.h"
#include "group/operation.h"
#include "torchcairn/options.h"

namespace torchcairn {

// How a step is to be stored whose difference from the last is known.
struct DeltaPlan {
  std::optional<DeltaSummary> delta{};  // Nothing for a step that is whole, and carries no delta.
  bool carries_all = false;  // An anchor otherwise carries only those deltas that are small.
};

// One rank's, for one save. The methods are called in this order, and what they throw fails the
// save. Dropping a target before its commit removes what has been written.
class SaveTarget {
 public:
  virtual ~SaveTarget() = default;

  // On rank 0, before anything is written. Returns the id of the save.
  virtual std::string begin() = 0;
  virtual Location directory_for(const std::string& save_id) = 0;
  // Where the save's one file goes, if it does not go into that directory under its own name.
  virtual std::optional<Location> only_file(const std::string& /*save_id*/) const { return {}; }
  // These two are for rank 0. The offer's base_id is the save_id of an earlier save to this tier.
  virtual DeltaPlan plan_delta(const DeltaSummary& /*offer*/) { return {}; }
  // The name of a whole checkpoint beside this one, whose files it is to reuse. Empty for none.
  virtual std::string to_reuse() const { return ""; }
  virtual void before_writing() {}
  // When a write finds its directory gone. Throws the cause, if it knows one.
  virtual void explain_loss() const {}
  // On rank 0, once all `ranks` have written. Says whether there is more to do.
  virtual bool commit(Manifest& manifest, int ranks) = 0;
  // On every rank, with the save's operation, if there is.
  virtual void follow_up(GroupOperation operation) = 0;
};

// Whoever records the save as a step of a run, or as a copy of one.
class StepRecorder {
 public:
  virtual ~StepRecorder() = default;

  // The hooks below run on rank 0, in this order, around the commit. What they throw fails the
  // save.
  virtual void before_beginning() {}
  virtual DeltaPlan plan_delta(const DeltaSummary& /*offer*/) { return {}; }
  virtual std::string to_reuse() const { return ""; }
  virtual std::optional<StepRecord> make_record(const std::string& save_id) = 0;
  virtual void annotate(Summary& /*summary*/) {}
  virtual void check_replaceable(const std::string& /*save_id*/) {}
  // Says whether there is more to do, once the ranks have their answer.
  virtual bool after_commit() { return false; }

  // On every rank: before it writes its files, and with the operation if there is more to do. Only
  // rank 0 is given the id of the save.
  virtual void before_writing(const std::string& /*save_id*/) {}
  virtual void follow_up(GroupOperation /*operation*/) {}
};

// The ordinary target: a directory that all ranks see.
class SharedDirectory final : public SaveTarget {
 public:
  // `recorder` may be null. The save's id starts with `id_prefix`.
  SharedDirectory(Location directory, const SaveOptions& options,
                  std::shared_ptr<StepRecorder> recorder, Stopwatch stopwatch = {},
                  std::string id_prefix = "");

  std::string begin() override;
  Location directory_for(const std::string& /*save_id*/) override { return directory_; }
  DeltaPlan plan_delta(const DeltaSummary& offer) override {
    return recorder_ ? recorder_->plan_delta(offer) : DeltaPlan();
  }
  std::string to_reuse() const override { return recorder_ ? recorder_->to_reuse() : ""; }
  void before_writing() override;
  void explain_loss() const override;
  bool commit(Manifest& manifest, int ranks) override;
  void follow_up(GroupOperation operation) override { recorder_->follow_up(std::move(operation)); }

 private:
  Location directory_;
  double patience_;
  std::optional<std::vector<std::string>> take_over_;
  std::optional<EarlierTop> earlier_top_;  // If others may write there.
  std::shared_ptr<StepRecorder> recorder_;
  Stopwatch stopwatch_;
  std::string id_prefix_;
  std::optional<Commit> commit_;  // On rank 0.
};

}  // namespace torchcairn
