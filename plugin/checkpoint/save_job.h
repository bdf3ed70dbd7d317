#pragma once

#include "base/stopwatch.h"
#include "checkpoint/live_state.h"
#include "checkpoint/save_plan.h"
#include "engine/snapshot.h"
#include "engine/writer.h"
#include "format/commit.h"
#include "group/session.h"

namespace torchcairn {

struct SaveRequest {
  std::string path;
  // Called on the saving thread. Under a group, what it throws is raised on every rank.
  std::function<LiveState()> describe;
  SaveOptions options{};

  // For a manager. The two functions run on rank 0, just before and just after the commit.
  std::function<StepRecord()> make_record{};
  std::function<void()> after_commit{};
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
  void commit();
  void keep_failure(const std::function<void()>& work);

  SaveRequest request_;
  Session session_;
  Stopwatch stopwatch_;
  std::optional<Location> directory_;

  LiveState state_;
  std::vector<KeyEntry> entries_;
  std::vector<Part> held_;  // Parallel to the offer's holdings.
  std::vector<Part> parts_;
  std::string save_id_;
  std::unique_ptr<Snapshot> snapshot_;
  std::exception_ptr failure_;

  // Rank 0's.
  std::unique_ptr<SavePlan> plan_;
  std::unique_ptr<Commit> commit_;
  std::vector<AssetFile> assets_;
};

}  // namespace torchcairn
