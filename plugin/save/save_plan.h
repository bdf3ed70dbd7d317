#pragma once

#include "engine/writer.h"
#include "live/live_state.h"
#include "save/rank_contents.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Who writes what, and the manifest that will result. It holds no address and touches no file.
struct SavePlan {
  std::vector<std::vector<Duty>> duties;  // For each rank.
  Manifest manifest{};
  std::vector<ExposedFile> exposed_files{};  // Rank 0 writes them.
  size_t chosen_files = 0;  // So many come first that the option `safetensors` has asked for.
  RankContents contents{};
  bool is_repeatable = true;

  // Call at the start of each save.
  void begin(const SaveOptions& options);
  // See RankContents::split_replicas(). Throws MismatchError if the options allow no difference.
  std::vector<Orders> split_replicas(Moment moment,
                                     const std::vector<std::vector<uint64_t>>& checksums,
                                     const SaveOptions& options);
  void add_report(Report report);
  // Once all ranks have reported: all but the save id, the step record and the assets.
  Manifest& finish();
  // Drops what belonged to one save alone.
  void keep_outline();
};

// Rank 0's way from the ranks' offers to a plan.
class SavePlanner {
 public:
  explicit SavePlanner(int world_size);

  // In order of rank.
  void add_offer(int rank, const Offer& offer);

  // Checks keys and coverage, and gives each box to one of the ranks that hold it, balancing the
  // bytes. Throws MismatchError for a gap or an overlap. `own` is rank 0's, for its files.
  SavePlan plan(const SaveOptions& options, const LiveState& own = {}) &&;

 private:
  struct Claim {
    Holding holding;
    uint32_t index = 0;  // Among its rank's holdings.
    int rank = 0;
    VertexId vertex = kNoId;  // Tied vertices each have a claim.
  };
  // The claims to one box, in order of rank.
  struct Replicas {
    TensorId tensor;
    std::span<const Claim> claims;
  };

  // Of one tensor, box by box.
  std::vector<Replicas> check(TensorId tensor, std::vector<Claim>& claims);
  void add_library_files(const LiveState& own);
  void note_replicas(const std::vector<Replicas>& boxes);
  void share_out(const std::vector<Replicas>& shared);
  void give(const Claim& claim, TensorId tensor, const Box& box);
  void list_shares();

  GraphUnion union_;
  std::vector<Claim> claims_;
  std::vector<RankContents::Share> shares_;  // For each rank, like the next.
  std::vector<uint64_t> loads_;
  SavePlan plan_;
};

}  // namespace torchcairn
