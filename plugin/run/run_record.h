// What the steps cannot say for themselves: which of them a rollback has left behind, and which
// steps on the nodes belong to the run. It is written before the commit that relies on it, and kept
// in two files, so that one may be damaged. A run without rollbacks and nodes has none.
//
// On an object store, run.pb may be put or deleted late. The second copy therefore has its revision
// in its name, the higher revision decides, and a removal leaves a copy that says so.
#pragma once

#include "run/step.h"

namespace torchcairn {

// A node may be away while the run is rolled back or overwritten, so no node can tell which of its
// steps count. Each manager starts a branch when it opens or restores, and the ids of its saves
// start with the branch's. The record names the branch once its first step is on the nodes.
struct NodeLine {
  std::string branch{};
  // The last step that counts of each earlier branch, if it is beyond the main directory's.
  std::vector<std::string> ancestors{};
  std::string folder{};    // The run's, in each node's directory. Release 0.2.0 names none.
  std::string run_path{};  // Where the main directory was, which tells a copy of it.
  bool is_closed = false;  // The job has ended with its last step in the main directory.

  static NodeLine with_new_branch();
  static std::string branch_of(std::string_view save_id_or_name);
  bool has(const Position& position, std::string_view save_id_or_name) const;

  // Only rank 0 records the closing, and the other ranks may go on before it has.
  static void note_closing(const std::string& branch);
  bool is_known_to_be_closed() const;
};

struct RunRecord {
  struct Superseded {
    std::string save_id;
    uint64_t kept_until = 0;  // The step is not pruned before the commit with this sequence.

    bool operator==(const Superseded&) const = default;
  };
  using Steps = std::map<std::string, Superseded, std::less<>>;  // By name.

  // A rollback or an overwrite on an object store, where late requests can bring a deleted step
  // back. Whatever the run had committed beyond `step` by then is superseded.
  struct Cut {
    int64_t step = 0;
    uint64_t sequence = 0;  // The highest until then.
    double time = 0;

    bool operator==(const Cut&) const = default;
  };

  Steps superseded{};
  std::vector<Cut> cuts{};
  std::optional<NodeLine> nodes{};
  bool is_stored = false;
  uint64_t revision = 0;  // Zero unless it was written to an object store.
  // Only in release 0.2.0's: the main directory's highest when the branch began.
  std::optional<uint64_t> released_sequence{};

  // Null unless it lists this very commit.
  const Superseded* find(const Step& step) const;
  // `directory_hash` is that of the run's path.
  bool cuts_off(const Step& step, const std::string& directory_hash) const;
  // Of `steps`, and of all steps before a cut.
  uint64_t highest_sequence(std::span<const Step> steps) const;
};

std::string encode_run_record(const RunRecord& record);
// Throws CheckpointError if it is damaged.
RunRecord decode_run_record(std::string_view bytes);

// `names` are those in the run's directory. Throws if it has a record, and no copy can be read.
RunRecord read_run_record(const Location& run, std::span<const std::string> names);
// Both are atomic and durable.
void write_run_record(const Location& run, RunRecord record);
void remove_run_record(const Location& run);
// Before all steps are deleted.
void reset_run_record(const Location& run, uint64_t highest_sequence);

bool is_run_record_name(std::string_view name);

// What a crash in the middle of writing leaves.
constexpr std::string_view kRecordDraftName = "run.pb.pending";

}  // namespace torchcairn
