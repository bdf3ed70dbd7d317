#pragma once

#include "run/node_tier.h"

namespace torchcairn {

// A manager's run: its steps in both tiers, and which of them the next save continues. Opening it
// and restoring from it change no step, unless the options say to overwrite.
//
// The const methods are local and thread-safe. For the others, every rank makes the same calls in
// the same order, one at a time, and none while a save is in flight.
class Run {
 public:
  // With another naming it is a library's run, and goes on from that library's own steps too.
  Run(Location directory, const ManagerOptions& options, Naming naming = {});

  const Naming& naming() const { return main_->naming(); }
  const Location& directory() const { return main_->directory(); }
  // Of the main directory.
  History history() const;
  // Throws NotFoundError if the main directory has no such step.
  std::string path(int64_t step) const;

  // What the run was opened at, or has last restored.
  const std::optional<Step>& start() const { return start_; }
  // Restores `step`, or else the furthest sound one. Nothing if the run has nothing at all.
  std::optional<Restored> restore(std::optional<int64_t> step,
                                  const std::function<const LiveState&()>& describe,
                                  const RestoreRequest& request);
  // A library reads a step bit by bit. This chooses one as restore() does, from those below
  // `before`, and the next two read from it.
  std::optional<ShownFiles> choose(std::optional<int64_t> step, std::optional<int64_t> before,
                                   const FileRequest& request);
  ShownFiles show_start(const FileRequest& request) const;
  Restored restore_start(const std::function<const LiveState&()>& describe,
                         const RestoreRequest& request) const;

  // Where saves go. Throws if the first would abandon steps that the user has not given up.
  Tier& tier_for_saving();
  Tier& front() const {
    return nodes_ && !options_.read_only ? static_cast<Tier&>(*nodes_) : *main_;
  }
  // The checkpoint whose files a save to that tier may reuse, if `committed` is the last step.
  std::optional<Location> previous(const Position& committed) const;
  // Has closing treat the restored step as one that this manager has saved.
  void claim_start() const;
  // Brings the step that was last saved or restored to the main directory, and adds rank 0's
  // metadata and assets to it there. All ranks run `check` first.
  void add_extras(const Position& position, const SaveOptions& extras,
                  const std::function<void()>& check);
  // Only on rank 0.
  Leaders& leaders() { return leaders_; }

 private:
  // What rank 0 has found.
  struct Survey {
    History main{};
    std::optional<NodeLine> line{};
    std::vector<Step> steps{};  // Of both tiers, oldest first, and none that is superseded.
    std::optional<Position> furthest_stray{};  // On the nodes, and not of the run's line.
  };
  using Choice = std::function<std::vector<Step>(const Survey&)>;
  using Reader = std::function<bool(const Step&)>;  // False if a part of the step is gone.

  const Tier& tier_of(const Step& step) const;
  void resume(std::optional<int64_t> step, std::optional<int64_t> before, const Reader& read);
  void clear_stale_caches() const;
  void meet_nodes(const std::function<std::optional<NodeLine>()>& find_line);
  std::optional<NodeLine> open_directory(History& found);
  std::vector<Step> agree_on(const std::string& topic, Survey& survey,
                             const std::function<History()>& look, const Choice& choose);
  std::vector<Step> to_resume(const Survey& survey, std::optional<int64_t> before) const;
  std::vector<Step> to_restore(const Survey& survey, int64_t step) const;
  std::optional<std::string> unseen_nodes(const Survey& survey) const;
  void check_nothing_is_left(const Survey& survey) const;
  const Step* try_in_turn(std::span<const Step> steps, const Reader& read, bool is_chosen) const;
  void continue_from(std::optional<Step> step, bool is_chosen, Survey survey);

  ManagerOptions options_;
  std::shared_ptr<DirectoryTier> main_;
  std::shared_ptr<NodeTier> nodes_;  // Null without a node directory.
  std::optional<Step> start_;
  Leaders leaders_;
  mutable std::mutex last_look_mutex_;
  mutable History last_look_;  // Only of an object store.
};

}  // namespace torchcairn
