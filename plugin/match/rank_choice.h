// Which rank's part of a checkpoint one restore takes, wherever the saving ranks differed.
#pragma once

#include "graph/ranks.h"
#include "match/match.h"

namespace torchcairn {

class RankChoice {
 public:
  RankChoice(const Graph& saved, const Graph& live, const MatchOptions& options)
      : saved_(saved), live_(live), options_(options) {}

  // Both are for WalkOptions::choose_rank. Walk the live graph first, and keep its entries.
  VertexId choose_live(const std::string& key, const Vertex& vertex);
  VertexId choose_saved(const std::vector<KeyEntry>& live_entries, const std::string& key,
                        const Vertex& vertex);

  // The live keys that get nothing, each with the reason if that is a mismatch.
  const std::map<std::string, std::string>& left_alone() const { return left_alone_; }

 private:
  // What the live state has at one key.
  struct Asker {
    const Vertex* vertex = nullptr;    // At the key itself.
    const Vertex* per_rank = nullptr;  // The nearest at the key or above it.
    bool takes_whatever = false;       // The vertex is not filled by the names that it has.
    bool is_generator = false;
    bool is_buffer = false;
  };

  Asker asker_at(const std::string& name) const;
  bool is_live(const std::string& name) const;
  bool is_cut_otherwise(const Asker& asker, VertexId own) const;
  VertexId choose_parts(const std::string& key, const Vertex& vertex, const Asker& asker);
  VertexId choose_for_stranger(const std::string& key, const Vertex& vertex, const Asker& asker);
  VertexId leave_alone(const std::string& key, std::string reason = {});

  const Graph& saved_;
  const Graph& live_;
  const MatchOptions& options_;
  std::map<std::string, const Vertex*, std::less<>> live_per_rank_;
  std::map<std::string_view, const KeyEntry*> live_by_key_;
  std::map<std::string, std::string> left_alone_;
};

}  // namespace torchcairn
