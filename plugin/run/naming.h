// What the checkpoints of a run are called.
#pragma once

#include "storage/location.h"
#include "torchcairn/info.h"

namespace torchcairn {

// How far a run has come. A recovery point lies after the step before its epoch.
struct Position {
  int64_t step = 0;
  std::optional<Recovery> recovery{};

  // As a manager names it: "120" or "recovery-3-450".
  std::string directory_name() const;
  static std::optional<Position> of_directory(std::string_view name);
  // On a node: "120.<save id>", or "2.recovery-3-450.<save id>" after step 2.
  std::string name_on_nodes(std::string_view save_id) const;
  static std::optional<Position> of_name_on_nodes(std::string_view name);
  // "step 120" or "epoch 3, batch 450".
  std::string to_string() const;

  auto operator<=>(const Position&) const = default;
};

class Naming {
 public:
  // A manager's names.
  Naming() = default;
  // With a prefix, a name is that, a number and the suffix, and the number gives the order. Without
  // one, any name with the suffix counts, by time. `marker` is the file that another program writes
  // last in its own checkpoints.
  explicit Naming(std::optional<std::string> prefix, std::string suffix = "",
                  std::string marker = "")
      : is_own_(false),
        prefix_(std::move(prefix)),
        suffix_(std::move(suffix)),
        marker_(std::move(marker)) {}

  // For a run whose steps have names that say nothing, so that it knows only those on its nodes.
  static Naming none() { return Naming("/"); }
  // The namings by which some of `names` can only be steps, as "checkpoint-100" and "last.ckpt"
  // can.
  static std::vector<Naming> guesses_for(std::span<const std::string> names);
  // One that takes all of the directory's committed checkpoints. Nothing if it has none.
  static std::optional<Naming> loosest_in(const Location& directory);

  // Nothing if it is no such name. By time, every name has step 0.
  std::optional<Position> position_of(std::string_view name) const;
  // Not by time.
  std::string name_of(const Position& position) const;

  bool is_none() const { return prefix_ == "/"; }
  bool is_own() const { return is_own_; }
  bool is_guess() const { return is_guess_; }
  bool is_by_time() const { return !is_own_ && !prefix_; }
  // Whether the naming tells checkpoints from whatever else is in the directory.
  bool is_selective() const { return !is_by_time() || !suffix_.empty(); }
  const std::string& marker() const { return marker_; }

 private:
  bool is_own_ = true;
  bool is_guess_ = false;
  std::optional<std::string> prefix_;
  std::string suffix_;
  std::string marker_;
};

// Whether a file's name ends as those of other programs' checkpoints do.
bool has_checkpoint_ending(std::string_view name);

}  // namespace torchcairn
