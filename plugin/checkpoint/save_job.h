#pragma once

#include "base/stopwatch.h"
#include "checkpoint/live_state.h"
#include "checkpoint/save_plan.h"
#include "engine/snapshot.h"
#include "engine/writer.h"
#include "format/commit.h"
#include "group/operation.h"

namespace torchcairn {

// Whoever records the save as a step of a run, or as a copy of one.
class StepRecorder {
 public:
  virtual ~StepRecorder() = default;

  // These run on rank 0, in this order, around the commit. What they throw fails the save.
  virtual StepRecord make_record(const std::string& save_id) = 0;
  virtual void check_replaceable(const std::string& /*save_id*/) {}
  // Says whether there is more to do, once the ranks have their answer.
  virtual bool after_commit() { return false; }

  // On every rank: before it writes its files, and with the operation if there is more to do.
  virtual void before_writing() {}
  virtual void follow_up(GroupOperation /*operation*/) {}
};

struct SaveRequest {
  std::string path;
  // Called on the saving thread. Under a group, what it throws is raised on every rank.
  std::function<LiveState()> describe;
  SaveOptions options{};

  std::shared_ptr<StepRecorder> recorder{};
  bool reuse = false;
  std::optional<Location> previous{};  // The checkpoint to reuse files of.
};

// One rank's side of one save: plan(), then optionally the snapshot, then write().
class SaveJob {
 public:
  explicit SaveJob(SaveRequest request);

  // Agrees with the other ranks on who writes what. Rank 0 writes the assets.
  void plan();

  // After this, only steady tensors are still needed, until copy_steady(). Failures of both are
  // kept for write(), where the other ranks hear of them.
  void start_snapshot(Scratch& buffer);
  void copy_steady();

  // Writes, commits and logs.
  void write();

 private:
  Offer make_offer();
  void begin_commit();
  void accept(Orders orders);
  Report write_files();
  bool commit();
  void keep_failure(const std::function<void()>& work);

  SaveRequest request_;
  GroupOperation operation_;
  Stopwatch stopwatch_;
  std::optional<Location> directory_;

  LiveState state_;
  std::vector<KeyEntry> entries_;
  std::vector<TensorSlice> held_;  // Parallel to the offer's holdings.
  std::vector<TensorSlice> slices_;
  std::string save_id_;
  std::unique_ptr<Snapshot> snapshot_;
  std::exception_ptr failure_;

  // Rank 0's.
  std::unique_ptr<SavePlan> plan_;
  std::unique_ptr<Commit> commit_;
  std::vector<AssetFile> assets_;
};

}  // namespace torchcairn
