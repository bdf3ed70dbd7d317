// nodes.pb, in a run's main directory: which of the steps on nodes belong to the run.
//
// A node may be away while the run is rolled back or overwritten, so no node can tell. Each manager
// starts a branch when it opens or restores, and the ids of its saves start with the branch's. The
// record names the branch once its first step is on the nodes.
#pragma once

#include <set>

#include "manager/resume_point.h"

namespace torchcairn {

struct BranchRecord {
  std::string id{};
  // The last step that counts of each earlier branch, if it is beyond the main directory's.
  std::vector<ResumePoint> ancestors{};
  // Commits in the main directory that the branch does not continue. Its first there records that.
  std::set<std::string> left_behind{};
  uint64_t sequence = 0;      // The main directory's highest, when the branch began.
  bool is_persisted = false;  // The job has ended with its last step in the main directory.
};

std::string new_branch_id();
std::string branch_of(std::string_view save_id);

std::string encode_branch_record(const BranchRecord& record);
// Nothing if it is damaged.
std::optional<BranchRecord> decode_branch_record(std::string_view bytes);

// Nothing if there is none, or with a warning if it is damaged.
std::optional<BranchRecord> read_branch_record(const Location& run);
// Both are atomic and durable.
void write_branch_record(const Location& run, const BranchRecord& record);
void remove_branch_record(const Location& run);

}  // namespace torchcairn
