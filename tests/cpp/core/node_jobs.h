// Jobs of several ranks, as threads, with a directory for each node.
#pragma once

#include "core/runs.h"
#include "layout/sharding.h"

namespace torchcairn::test {

// One rank's rows of a tensor whose elements count up from `number`.
class RowState : public HostState {
 public:
  RowState(int rank, int ranks, int32_t number)
      : first_(kRows / ranks * rank * kColumns),
        elements_(add("rows",
                      Sharding{{kRows, kColumns},
                               {kRows / ranks, kColumns},
                               {{{{kRows / ranks * rank, 0}, {kRows / ranks, kColumns}}, {0, 0}}},
                               ""},
                      number)) {}

  virtual ~RowState() = default;

  virtual int32_t number() const {
    EXPECT_TRUE(
        std::ranges::equal(elements_, std::views::iota(elements_[0], elements_.back() + 1)));
    return elements_[0] - first_;
  }

 private:
  static constexpr int kRows = 12;  // For up to four ranks.
  static constexpr int kColumns = 5;

  int32_t first_;
  const Elements& elements_;
};

struct NodeRank {
  void save(int32_t step, int32_t number) {
    const RowState state(rank, ranks, number);
    if (run.step_is_due(step, false)) run.save(state.saving(), {}, {});
  }
  void save(int32_t step) { save(step, step); }

  // The number of the state that was restored, or kNothing.
  int32_t restore(std::optional<int64_t> step = {}) {
    const RowState state(rank, ranks, 0);
    return run.restore(step, state.restoring(), {}) ? state.number() : kNothing;
  }

  int rank;
  int ranks;
  torchcairn::ManagerCore run;
};

// Runs `work` on a rank for each of the node directories.
inline void run_job(const std::string& main, const std::vector<std::string>& nodes,
                    const ManagerOptions& options, const std::function<void(NodeRank&)>& work) {
  const int ranks = static_cast<int>(nodes.size());
  ThreadRanks(ranks).run([&](int rank, const std::shared_ptr<Group>& group) {
    ManagerOptions own = options;
    own.save.group = group;
    own.save.timeout = 60;
    own.node_directory = nodes[rank];
    NodeRank member{rank, ranks, {main, own}};
    work(member);
  });
}

// The directories of the steps on a node.
inline std::vector<Location> steps_on(const std::string& node) {
  std::vector<Location> steps;
  const Location root = Location::resolve(node);
  for (const FileInfo& run : root.list()) {
    for (const FileInfo& step : (root / run.name).list())
      steps.push_back(root / run.name / step.name);
  }
  return steps;
}

inline void flip_byte(const Location& file, uint64_t from_end) {
  std::string bytes = read_range(*file.open(), 0, file.open()->size());
  if (bytes.empty()) return;
  bytes[bytes.size() - 1 - (from_end % bytes.size())] ^= 1;
  file.fs().remove(file.path());
  write_file(file, bytes);
}

}  // namespace torchcairn::test
