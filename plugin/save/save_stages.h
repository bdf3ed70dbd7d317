// One rank's side of a save, as stages. Each takes the result of the one before:
//
//   describe   SaveRequest  -> LiveState      the adapter's objects as a graph, or its sketch
//   offer      LiveState    -> OfferedState   the boxes that this rank holds, sent to rank 0
//   plan       the offers   -> PlannedSave    rank 0's answer: which of them this rank writes
//   compare    PlannedSave                    replicas that differ become per-rank, with new duties
//   snapshot   PlannedSave  -> CopiedSave     only in the background
//   delta      either       -> DeltaOrders    only with a baseline, in a round of its own
//   write      either       -> Report         this rank's data files
//   commit     the reports                    rank 0's manifest
//
// The offer and the plan are one round between the ranks, and the last two stages another. The
// first is left out if a round before it finds that all can follow a known plan. Comparing takes
// one round, or two if something differs. With `overlap`, steady tensors are compared just before
// they are copied. What a stage throws on one rank is thrown on all, and leaves the old checkpoint
// whole.
#pragma once

#include "engine/change_watch.h"
#include "engine/snapshot.h"
#include "save/outline.h"
#include "save/save_request.h"

namespace torchcairn {

// Assets that are read after the call has returned. Dropping it removes their files.
struct HandedAssets {
  HandedAssets() = default;
  ~HandedAssets();
  HandedAssets(const HandedAssets&) = delete;
  HandedAssets& operator=(const HandedAssets&) = delete;

  std::map<std::string, Asset> by_name;
};

// Rank 0's share of a planned save.
struct PendingCommit {
  SavePlan plan;
  std::string save_id;
  std::vector<AssetFile> assets{};
  std::unique_ptr<HandedAssets> handed{};
};

// Dropping it removes what has been written.
struct PlannedSave {
  SaveRequest request;  // With a target.
  GroupOperation operation;
  Location directory;
  std::string save_id;
  OfferedState state;
  std::unique_ptr<KnownPlan> known;
  KnownPlans* plans;  // Where that goes once the save has succeeded.
  std::optional<PendingCommit> pending;
  std::optional<std::vector<Duty>> amended_duties{};  // Once replicas have been found to differ.

  // What this rank writes of `state`, in the order of its holdings.
  const std::vector<Duty>& duties() const {
    return amended_duties ? *amended_duties : known->orders.duties;
  }
};

// Describes, offers, plans and compares what cannot wait. Rank 0 writes the assets.
PlannedSave plan_save(SaveRequest request, KnownPlans& plans);

void write_and_commit(PlannedSave save);

// A planned save whose slices are in a snapshot. A failure to copy them is kept for
// write_and_commit(), where the other ranks hear of it.
class CopiedSave {
 public:
  // Copies all but the steady tensors into `memory`, which must outlive it. With `overlap` it then
  // keeps only the memory of the steady ones, and no object of the program's.
  CopiedSave(PlannedSave save, SnapshotMemory& memory);
  // Copies the rest, and lets go of it.
  void copy_steady();

  friend void write_and_commit(CopiedSave save);

 private:
  void keep_failure(const std::function<void()>& work);

  PlannedSave save_;
  IoOptions io_;
  std::unique_ptr<ChangeWatch> steady_watch_;
  std::unique_ptr<Snapshot> snapshot_;
  std::exception_ptr failure_;
  std::exception_ptr shared_failure_;  // The other ranks have heard of it.
};

}  // namespace torchcairn
