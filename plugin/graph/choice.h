// The ways in which a user picks and renames keys, and how they all come down to prefixes.
#pragma once

#include "graph/keys.h"

namespace torchcairn {

// Each is asked about many keys at once: those of tensors and values, and of whatever is taken only
// whole, such as a sparse tensor or per-rank state. For `rename`, an optimizer is taken whole too.
struct KeyFunctions {
  using Keys = std::vector<std::string>;
  using Test = std::function<std::vector<bool>(const Keys&)>;

  Test select{};
  Test exclude{};
  std::function<Keys(const Keys&)> rename{};

  bool empty() const { return !select && !exclude && !rename; }
};

struct KeyChoice {
  std::vector<std::string> select{};
  std::vector<std::string> exclude{};
  std::map<std::string, std::string> rename{};
  KeyFunctions functions{};
  // Whether a prefix with wildcards that names no key as it stands is a pattern.
  bool has_patterns = false;

  bool empty() const {
    return select.empty() && exclude.empty() && rename.empty() && functions.empty();
  }
  // Of the prefixes alone.
  Selection selection() const { return Selection(select, exclude); }

  // The same choice among the keys of `saved` and of `other`, made only of prefixes. Throws
  // NotFoundError if a function selects nothing, or a pattern renames nothing.
  KeyChoice resolved(const Graph& saved, const Graph* other = nullptr) const;
  // Takes only what is saved below `key`, which the names lose. The prefixes in `select` are
  // ignored, and all else speaks of keys from there down.
  KeyChoice resolved_below(const std::string& key, const Graph& saved,
                           const Graph* other = nullptr) const;
};

// The part of `graph` that a resolved choice names, under its new keys and with the same tensor
// ids.
Graph chosen_part(const Graph& graph, const KeyChoice& choice);

}  // namespace torchcairn
