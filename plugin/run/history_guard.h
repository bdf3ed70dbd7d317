#pragma once

#include <mutex>
#include <set>

#include "run/history.h"

namespace torchcairn {

// What the writer of a run, on rank 0, has to be sure of before it commits or deletes. It knows the
// commits and the record that it has seen on opening or restoring, and its own. Any other is a
// ConflictError.
//
// Thread-safe. Each method that looks at the directory throws what History::scan() does.
class HistoryGuard {
 public:
  // Where the manager's saves go on from.
  struct Fork {
    std::optional<Position> from{};
    std::string name{};  // Of that step, which counts again if it was superseded.
    // Otherwise the steps beyond it were passed over, and stay for a while.
    bool is_chosen = false;
  };

  HistoryGuard(Location directory, ManagerOptions options, Naming naming = {});

  // Takes the run as it is, on opening or restoring it. It writes nothing.
  void accept(History history, Fork fork);
  Ranking ranking() const;
  // Shows the run as it was at the last look.
  void consult(const std::function<void(const History&)>& look) const;
  // Records that all beyond the fork is superseded, and which steps on the nodes count from now on.
  // It does so once after each accept().
  void start_line(const std::optional<NodeLine>& nodes);
  void check_on_line(const Step& on_nodes);
  void mark_closed();

  // Before the manager's first save writes its files.
  void clear_leftovers(const std::string& own_save);
  // Adds what depends on the other checkpoints: the sequence, the ranking and the best metric.
  StepRecord complete(StepRecord record, const std::string& save_id);
  void check_known(const Position& position, const std::string& save_id) const;
  void add_metrics(const Position& position, const Metrics& metrics);
  void add_extras(const Position& position, const SaveOptions& extras);

  // Retention will keep another in the place of this anchor, in whose chain damage has been found.
  void distrust(const Step& anchor);
  // After a commit: what retention lets go. If the directory cannot be read, that is nothing, with
  // a warning.
  std::vector<Step> expired_after(const Position& committed, bool prunes);
  // After the pruning. A failure is logged.
  void tidy_record();

 private:
  const Step& step_to_amend(const Position& position);
  void look_again();
  void check_commit(const Position& position, const std::string& commit) const;
  void check_record();
  RunRecord present_record() const;
  void store(RunRecord record, bool even_if_unchanged = false);
  void rank(StepRecord& record) const;

  Location directory_;
  ManagerOptions options_;
  Naming naming_;
  mutable std::mutex mutex_;
  History history_;
  std::optional<Fork> fork_;
  Ranking ranking_;
  std::set<std::string> known_commits_;
  std::set<std::string> unsound_anchors_;
  RunRecord known_record_;
  std::optional<RunRecord> attempted_record_;  // A write that has failed may have landed.
  bool has_cleared_leftovers_ = false;
};

}  // namespace torchcairn
