// Decides, on rank 0, whether a step may rest on the one before it, or has to be whole.
#pragma once

#include "run/history_guard.h"
#include "save/save_target.h"

namespace torchcairn {

// For one save at a time.
class Anchors {
 public:
  Anchors(Location run, std::shared_ptr<HistoryGuard> guard, std::optional<int64_t> keep_period)
      : run_(std::move(run)), guard_(std::move(guard)), keep_period_(keep_period) {}

  DeltaPlan plan(DeltaSummary offer, const Position& position);
  // The deltas of later steps on the nodes know this one by the id that it has there.
  void note_copy(std::string id_on_nodes, std::string save_id) {
    last_copy_ = {std::move(id_on_nodes), std::move(save_id)};
  }

 private:
  // What has been seen of a step of the chain.
  struct Seen {
    std::string listing;
    uint64_t manifest_size = 0;
    std::vector<DataFile> files;
  };

  bool has_room(const std::vector<Step>& chain, const DeltaSummary& offer) const;
  // Both throw if a step of the chain can no longer be read.
  void check_listings(const std::vector<Step>& chain);
  void check_some_bytes(const std::vector<Step>& chain);

  Location run_;
  std::shared_ptr<HistoryGuard> guard_;
  std::optional<int64_t> keep_period_;
  std::pair<std::string, std::string> last_copy_;
  std::map<std::string, Seen> seen_;  // By save id.
  size_t next_to_read_ = 0;           // Among the chain's files, from the oldest on.
  uint64_t read_ahead_ = 0;           // The bytes by which a large file has passed a save's share.
};

}  // namespace torchcairn
