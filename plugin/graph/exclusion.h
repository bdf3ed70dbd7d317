// Keys that are left out of a graph, and names that lead to no key.
#pragma once

#include "graph/keys.h"

namespace torchcairn {

// Cuts the edges that lead to excluded keys. What also has another key stays under that one.
void cut_excluded(Graph& graph, const std::vector<std::string>& exclude);

// Whether what is None or empty now counts as having any key below it.
enum class Growth : uint8_t { kNone, kExpected };

// The prefixes that no key is under. A live graph also has the keys of a module's
// transient buffers and empty submodules, and of the slots that a parameter has yet to get.
std::vector<std::string> idle_prefixes(const std::vector<std::string>& prefixes, const Graph& graph,
                                       const std::vector<KeyEntry>& entries,
                                       Growth growth = Growth::kNone);

// For a reader that has no live state to leave alone. Throws UnsupportedError if the save had to do
// without something in `part`, which lies under `key`.
void check_nothing_left_out(const Graph& part, std::string_view key = {});

// Throws InvalidArgumentError for the first, if there is any.
void refuse_idle(std::string_view option, const std::vector<std::string>& idle,
                 std::string_view advice = {});

}  // namespace torchcairn
