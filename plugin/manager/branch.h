#pragma once

#include "manager/branch_record.h"

namespace torchcairn {

// Rank 0's knowledge of which steps, in both tiers, lie on the run's current line. See
// branch_record.h. For one thread at a time, but for check_current() beside a make_current() that
// has succeeded before.
class Branch {
 public:
  explicit Branch(Location run) : run_(std::move(run)) {}

  // What a resume tries, furthest first, and of equals the one on the nodes. It reads the record.
  std::vector<ResumePoint> resume_order(const History& main, const std::set<std::string>& on_nodes);
  // Whether, by that record, the nodes should have a step that the main directory lacks.
  bool expects_node_steps() const { return found_ && !found_->is_persisted; }

  // The furthest of `on_nodes` that does not count.
  const std::optional<Position>& furthest_stray() const { return furthest_stray_; }
  // Like expects_node_steps(), for a manager that has no nodes to ask.
  bool may_be_ahead_of(const History& main) { return resume_order(main, {}), expects_node_steps(); }

  struct Start {
    std::optional<Position> parent;  // What the next commit in the main directory continues.
    bool is_persisted = true;        // Whether that is the very checkpoint that was restored.
  };
  // Starts a new branch, after resume_order() and with the same history.
  Start start_from(const std::optional<ResumePoint>& point, const History& main);
  const std::string& id() const { return own_.id; }

  // Once the branch has a step on the nodes. Throws as check_current() does.
  void make_current();
  // Throws ConflictError if another manager has made its branch the current one since.
  void check_current() const;
  void mark_persisted();

 private:
  bool is_on_line(const ResumePoint& point) const;
  bool is_overtaken(const History& main) const;
  std::optional<BranchRecord> read_own_record() const;

  Location run_;
  // From resume_order(): the record if it counts, and the id in it in any case.
  std::optional<BranchRecord> found_;
  std::string found_id_;
  std::optional<Position> furthest_stray_;

  BranchRecord own_;
  std::string replaces_;
  bool is_current_ = false;
};

}  // namespace torchcairn
