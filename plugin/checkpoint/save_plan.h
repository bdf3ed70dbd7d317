#pragma once

#include "format/records.h"
#include "graph/graph_union.h"
#include "graph/keys.h"
#include "torchcairn/options.h"

namespace torchcairn {

// The coordinator's bookkeeping for one save: what all ranks hold, who writes what, and the
// manifest that results. It touches no file. Call the methods in the order that they stand in.
class SavePlan {
 public:
  explicit SavePlan(int world_size) : union_(world_size), duties_(world_size) {}

  // In order of rank.
  void add_offer(int rank, const Offer& offer);

  // Checks keys and coverage, and gives each box to one of the ranks that hold it, balancing the
  // bytes. Throws MismatchError for a gap, an overlap or replicas that differ.
  void assign(const SaveOptions& options);

  std::vector<Duty> take_duties(int rank) { return std::move(duties_[rank]); }

  void add_report(Report report);

  // All but the save id, the step record and the assets.
  Manifest& finish();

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

  void narrow_dtypes(const std::map<std::string, DType>& store_as,
                     const std::vector<KeyEntry>& entries);
  void check(TensorId tensor, std::string_view key, std::vector<Replicas>& shared);
  void share_out(const std::vector<Replicas>& shared);
  void give(const Claim& claim, TensorId tensor, const Box& box);

  GraphUnion union_;
  std::vector<std::vector<Claim>> claims_;  // For each tensor.
  std::vector<std::vector<Duty>> duties_;   // For each rank.
  std::vector<uint64_t> loads_;
  Manifest manifest_;
};

// The key of the weights to use for inference: an averaged model's, or else the only model's.
std::optional<std::string> default_inference_key(const Graph& graph,
                                                 const std::vector<KeyEntry>& entries);

}  // namespace torchcairn
