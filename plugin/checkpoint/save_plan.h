#pragma once

#include "engine/writer.h"
#include "format/records.h"
#include "graph/graph_union.h"
#include "graph/keys.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Who writes what, and the manifest that will result. It holds no address and touches no file.
struct SavePlan {
  std::vector<std::vector<Duty>> duties;  // For each rank.
  Manifest manifest{};
  std::vector<PlainFile> plain_files{};  // Rank 0 writes them.

  // What a later save needs to know of a rank, to follow the plan again.
  struct Contribution {
    // Each is the place among the rank's plain values or generators, and a node of the manifest.
    GraphUnion::NodeLinks values;
    GraphUnion::NodeLinks generators;
    std::string replicas;  // Equal for ranks that have digests of the same boxes.
  };
  std::vector<Contribution> contributions{};  // None if the plan depends on contents.

  // Call before the first report of each save.
  void begin(const SaveOptions& options);
  void add_report(Report report);
  // Once all ranks have reported: all but the save id, the step record and the assets.
  Manifest& finish();
  // Drops what belonged to one save alone.
  void keep_outline();
};

// Rank 0's way from the ranks' offers to a plan.
class SavePlanner {
 public:
  explicit SavePlanner(int world_size) : union_(world_size), duties_(world_size) {}

  // In order of rank.
  void add_offer(int rank, const Offer& offer);

  // Checks keys and coverage, and gives each box to one of the ranks that hold it, balancing the
  // bytes. What differs is taken from the lowest of them, with a warning. Throws MismatchError for
  // a gap or an overlap, and with `check_replicas` for what differs.
  SavePlan plan(const SaveOptions& options) &&;

 private:
  struct Claim {
    Holding holding;
    uint32_t index = 0;  // Among its rank's holdings.
    int rank = 0;
  };
  // The claims to one box, in order of rank.
  struct Replicas {
    TensorId tensor;
    std::span<const Claim> claims;
  };

  void check(TensorId tensor, std::string_view key, bool must_agree, std::vector<Replicas>& shared);
  void note_contribution(const Offer& offer, std::string_view replicas);
  void share_out(const std::vector<Replicas>& shared);
  void give(const Claim& claim, TensorId tensor, const Box& box);

  GraphUnion union_;
  std::vector<std::vector<Claim>> claims_;  // For each tensor.
  std::vector<std::vector<Duty>> duties_;   // For each rank.
  std::vector<uint64_t> loads_;
  std::vector<bool> is_in_plain_file_;  // For each tensor.
  Manifest manifest_;
  std::vector<SavePlan::Contribution> contributions_;
  bool is_repeatable_ = true;
};

// Sets the stored dtypes of the tensors.
void narrow_dtypes(Graph& graph, const std::vector<KeyEntry>& entries,
                   const std::map<std::string, DType>& store_as);

}  // namespace torchcairn
