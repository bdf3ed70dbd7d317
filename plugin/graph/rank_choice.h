// Which rank's part of a checkpoint one restore takes, wherever the saving ranks differed.
#pragma once

#include "graph/match.h"
#include "graph/ranks.h"

namespace torchcairn {

class RankChoice {
 public:
  RankChoice(const Graph& saved, const Graph& live, const MatchOptions& options)
      : saved_(saved), live_(live), options_(options) {}

  // Both are for WalkOptions::choose_rank. Walk the live graph first, and keep its entries.
  NodeId choose_live(const std::string& key, const Node& node);
  NodeId choose_saved(const std::vector<KeyEntry>& live_entries, const std::string& key,
                      const Node& node);

  // The live keys that get nothing, each with the reason if that is a mismatch.
  const std::map<std::string, std::string>& left_alone() const { return left_alone_; }

 private:
  // What the live state has at one key.
  struct Asker {
    const Node* node = nullptr;      // At the key itself.
    const Node* per_rank = nullptr;  // The nearest at the key or above it.
    bool takes_whatever = false;     // It is not filled by the names that it has.
    bool is_generator = false;
    bool is_buffer = false;
  };

  Asker asker_at(const std::string& name) const;
  bool is_live(const std::string& name) const;
  bool is_cut_otherwise(const Asker& asker, NodeId own) const;
  NodeId choose_parts(const std::string& key, const Node& node, const Asker& asker);
  NodeId choose_for_stranger(const std::string& key, const Node& node, const Asker& asker);
  NodeId leave_alone(const std::string& key, std::string reason = {});

  const Graph& saved_;
  const Graph& live_;
  const MatchOptions& options_;
  std::map<std::string, const Node*, std::less<>> live_per_rank_;
  std::map<std::string_view, const KeyEntry*> live_by_key_;
  std::map<std::string, std::string> left_alone_;
};

}  // namespace torchcairn
