#pragma once

#include "engine/array_copy.h"
#include "restore/broadcast.h"
#include "restore/restore.h"

namespace torchcairn {

struct OpenedRestore {
  const LiveState* live = nullptr;
  std::shared_ptr<Source> source{};
};

struct MatchedRestore : OpenedRestore {
  Match match{};
  std::optional<KeyChoice> keys{};  // See Restored.
  Replicas replicas{};              // What one rank reads for all.

  // Without arrays: what this rank will read, now or when a child that is attached later asks.
  ReadPlan needs_of(int rank) const;
  // Null if the read fills a whole tensor.
  const Sharding* sharding_of(const TensorRead& read) const;
  // Whether `read` fills an array with the whole saved tensor, as that was saved.
  bool is_replica(const TensorRead& read) const;
};

// Has made the new tensors, and checked all that can be checked without changing a live one.
class PreparedRestore {
 public:
  PreparedRestore(MatchedRestore matched, const RestoreRequest& request, int rank);
  PreparedRestore(const PreparedRestore&) = delete;
  PreparedRestore& operator=(const PreparedRestore&) = delete;

  // Ends the operation.
  Restored read(GroupOperation& operation, const IoOptions& io) &&;

 private:
  // A new array to read into, from which `target` is filled at the end.
  Array* stage(std::string_view key, Array& target, const std::vector<Block>& blocks,
               const ArrayFactory& make_array);
  void mark_written();

  MatchedRestore matched_;
  std::vector<std::shared_ptr<Array>> arrays_;
  // Only for an atomic restore.
  std::vector<std::shared_ptr<Array>> staged_;
  std::vector<ArrayCopy> last_copies_;
  ReadPlan plan_;  // The reading points into it.
  Source::Reading reading_;
};

}  // namespace torchcairn
