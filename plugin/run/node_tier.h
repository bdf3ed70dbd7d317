#pragma once

#include "run/persister.h"
#include "run/retention.h"

namespace torchcairn {

// The name of a run's folder in each node's directory. Runs never touch each other's.
std::string folder_on_nodes(const Location& run, const std::optional<NodeLine>& line);

// A run's steps on the nodes: where a save goes, what stays there, and which steps go on to the
// main directory.
class NodeTier final : public Tier, public std::enable_shared_from_this<NodeTier> {
 public:
  // Finds out which ranks share a node.
  NodeTier(std::shared_ptr<DirectoryTier> main, const ManagerOptions& options, std::string folder);
  // Warns if the newest step is only on the nodes.
  ~NodeTier() override;
  NodeTier(const NodeTier&) = delete;
  NodeTier& operator=(const NodeTier&) = delete;

  // A rank's message about the steps on its node, and rank 0's way to add them to those of others.
  Value list();
  static void add_listed(const Value& message, std::map<std::string, Step>& steps);

  // The next save continues `from`. Only rank 0 has the last three arguments, of which `steps` are
  // those of both tiers that count, oldest first.
  void continue_from(const std::optional<Step>& from, bool is_chosen, std::span<const Step> steps,
                     const std::optional<NodeLine>& line, const Leaders& leaders);
  // What the next save continues, if that is on the nodes.
  std::optional<Location> continued() const;
  // The step that was restored counts as this manager's, which closing persists.
  void claim_newest() { has_saved_ = is_newest_own_ = true; }

  std::optional<Restored> restore(const Step& step,
                                  const std::function<const LiveState&()>& describe,
                                  const RestoreRequest& request) const override;
  std::optional<ShownFiles> show(const Step& step, const FileRequest& request) const override;
  void make_room(const Position& position) override;
  bool is_busy(const Position& position) const override;
  std::shared_ptr<SaveTarget> target_for(StepPlan plan) override;
  void add_metrics(StepPlan plan) override;
  void join() const override;
  void wait() override;
  bool is_ahead() const override { return is_newest_own_ && is_newest_unsent(); }
  void persist_newest() override;
  void mark_closed() override;

 private:
  class Target;

  Value start_branch(const std::optional<Step>& from, bool is_chosen, std::span<const Step> steps,
                     const std::optional<NodeLine>& line, const Leaders& leaders);
  bool is_first_rank() const { return !options_.save.group || options_.save.group->rank() == 0; }
  bool is_newest_unsent() const { return newest_ && !persister_.has(newest_->name); }
  bool is_to_persist(const Position& position) const;
  bool persists_when_idle() const { return options_.overhead && !options_.persist_every; }
  size_t backlog_for(const Position& position) const;
  void finish_save(const NodeStep& step, const Manifest* manifest, GroupOperation operation);
  void send_newest();

  std::shared_ptr<DirectoryTier> main_;
  ManagerOptions options_;
  std::string folder_;
  Nodes nodes_;
  std::shared_ptr<NodeFolder> node_folder_;
  Persister persister_{main_, nodes_, node_folder_};

  // The last step that this manager has saved, or has restored and not found in the main directory.
  // It stays through a rollback until the next save, since the program may only have looked.
  std::optional<NodeStep> newest_;
  bool is_newest_own_ = false;
  bool has_saved_ = false;
  // What the next save continues, if that is only on the nodes.
  std::optional<NodeStep> continued_;
  std::vector<NodeStep> owed_;  // Worth keeping, and not persisted by an earlier life.
  // A save whose last round has failed, so that it may be the first of the current branch.
  std::string unconfirmed_step_;
  size_t known_to_have_ended_ = 0;

  // Only on rank 0.
  NodeLine line_;
  DivergenceCheck divergence_;
  bool has_diverged_ = false;
};

}  // namespace torchcairn
