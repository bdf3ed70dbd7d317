// On an object store, a long run keeps the summaries of its steps in one object, so that opening it
// costs no request for each step. It is only a cache: see History::revalidate().
#pragma once

#include "run/history.h"

namespace torchcairn {

constexpr std::string_view kIndexName = "steps.index";

// The index's bytes, which leave out the steps' metadata.
std::string index_of(const History& history);
// Empty unless the bytes are a sound index.
History parse_index(std::string_view bytes);

// Empty if there is no index, or no sound one.
History read_index(const Location& run);

// Writes it after every few commits, or removes it if losing `pruned` steps has made the run short.
// A failure is only logged.
void update_index(const Location& run, const History& history, size_t pruned);

void remove_index(const Location& run);

}  // namespace torchcairn
