#pragma once

#include "manager/persister.h"

namespace torchcairn {

// A manager's steps on the nodes: where a save goes, what stays there, and which steps go on to the
// main directory. All ranks make the same calls in the same order, apart from join(), and none
// while a save is in flight.
class NodeTier : public std::enable_shared_from_this<NodeTier> {
 public:
  // Finds out which ranks share a node.
  NodeTier(Location main, const ManagerOptions& options, std::shared_ptr<HistoryGuard> guard,
           std::shared_ptr<Pruner> pruner);
  // Warns if the newest step is only on the nodes.
  ~NodeTier();
  NodeTier(const NodeTier&) = delete;
  NodeTier& operator=(const NodeTier&) = delete;

  // Resuming. Only rank 0 has the main directory's history, and calls resume_order().
  std::vector<std::string> list() { return tiers_->shelf->list(); }
  std::vector<ResumePoint> resume_order(const History& main, const std::set<std::string>& on_nodes);
  // See SpreadCheckpoint.
  std::optional<Restored> restore(const ResumePoint& point,
                                  const std::function<const LiveState&()>& describe,
                                  const RestoreRequest& request) const;
  // The next save continues `point`, whose record is given if it has been restored. Until that save
  // is safe, the nodes keep those of `needed` that they have.
  void continue_from(const std::optional<ResumePoint>& point, const History& main,
                     std::span<const ResumePoint> needed, const std::optional<StepRecord>& record);
  // Call it before continue_from(), to say whether the user has chosen the step.
  void note_restore(bool is_rollback);
  // On rank 0, if the nodes have a further step that does not count, or none although they should.
  void warn_of_unusable_steps(const std::vector<ResumePoint>& order) const;

  // Before a save: throws the failure of a copy that the ranks know has ended, and waits while the
  // backlog is too long for this one.
  void make_room(const Position& position);
  std::shared_ptr<SaveTarget> target_for(StepRecord record);

  // These wait for the copies to the main directory. All but the first throw their failure, once.
  void join() const { persister_.join(); }
  void wait();
  // Also copies the newest step there, if it is not yet, and the ranks meet within `patience`
  // seconds. An earlier copy's failure is only logged.
  void persist_newest(double patience);
  // The same at the end of the job, when a rollback that no save has followed counts for nothing.
  void close(double patience);

 private:
  class Target;

  bool is_first_rank() const;
  bool is_newest_sent() const;
  bool is_to_persist(const Position& position) const;
  void finish_save(const NodeStep& step, const Manifest* manifest, GroupOperation operation);
  GroupOperation operation(const std::string& topic, double timeout) const;

  std::shared_ptr<Tiers> tiers_;
  Persister persister_{tiers_};
  // The last step that this manager has saved, or has restored and not found in the main directory.
  std::optional<NodeStep> newest_;
  // The same from before a rollback, with its parent in the main directory, until the next save.
  std::optional<std::pair<NodeStep, std::optional<Position>>> before_rollback_;
  // A save whose last round has failed, so that it may be the first of the current branch.
  std::string in_doubt_;
  size_t known_to_have_ended_ = 0;
};

}  // namespace torchcairn
