#include "match/ledger.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "graph/exclusion.h"
#include "graph/marks.h"

namespace torchcairn {

void Ledger::mark_used(EntryId saved) {
  used_vertices_[saved_.entries()[saved].vertex] = true;
  if (saved_.vertex(saved).tensor != kNoId) used_tensors_[saved_.vertex(saved).tensor] = true;
}

void Ledger::mark_all_used(EntryId saved) {
  mark_used(saved);
  for (const EntryId child : saved_.entries()[saved].children()) mark_all_used(child);
}

void Ledger::mark_restored(EntryId saved) {
  mark_used(saved);
  if (!saved_.vertex(saved).is_save_counter()) status_.restored.push_back(saved_.name(saved));
}

void Ledger::reject(EntryId live, EntryId saved, std::string reason) {
  mark_all_used(saved);
  mismatch(live_.key(live), std::move(reason));
}

void Ledger::finish() {
  list_unused();
  pass_over_transient_buffers();
  tidy_status(status_);
  warn_of_lost_differences();
}

std::vector<std::string> Ledger::idle_exclusions() const {
  if (options_.selection.exclusions().empty()) return {};
  std::vector<std::string> idle =
      idle_prefixes(options_.selection.exclusions(), saved_.graph(), saved_.entries());
  std::vector<std::string> names = idle;
  for (const std::string& prefix : idle) names.push_back(saved_.renames().apply(prefix));
  names = idle_prefixes(names, live_.graph(), live_.entries(), Growth::kExpected);
  std::erase_if(idle, [&](const std::string& prefix) {
    return !std::ranges::binary_search(names, prefix) ||
           !std::ranges::binary_search(names, saved_.renames().apply(prefix));
  });
  return idle;
}

void Ledger::list_unused() {
  std::vector<bool> is_optional(saved_.entries().size());
  for (EntryId id = 0; id < saved_.entries().size(); ++id) {
    const Vertex& vertex = saved_.vertex(id);
    const std::string& name = saved_.name(id);
    is_optional[id] = (id > 0 && is_optional[saved_.entries()[id].parent]) ||
                      (vertex.is_optional_annex() && !lists_all_attributes(vertex.value));
    if (!vertex.is_leaf() || used_vertices_[saved_.entries()[id].vertex] ||
        vertex.is_save_counter() || is_optional[id] || live_.is_left_alone(name) ||
        (vertex.tensor != kNoId && used_tensors_[vertex.tensor]) ||
        saved_.selected(id) != Selected::kWholly || !is_under(name, options_.within)) {
      continue;
    }
    // Renaming can bring equal values together under one key.
    if (const EntryId twin = saved_.find(name);
        saved_.vertex(twin).is_leaf() && used_vertices_[saved_.entries()[twin].vertex])
      continue;
    status_.unused.push_back(name);
    if (vertex.tensor != kNoId) status_.shapes[name] = saved_.graph().tensors[vertex.tensor].shape;
    std::string_view above = name;
    while (!above.empty() && live_.find(above) == kNoId) above = parent_key(above);
    const EntryId holder = live_.find(above);
    if (holder != kNoId && live_.vertex(holder).traits.attachable) status_.pending.push_back(name);
  }
}

// On either side: a buffer that one side makes for itself is neither missing nor unused.
void Ledger::pass_over_transient_buffers() {
  if (status_.missing.empty() && status_.unused.empty()) return;
  const auto is_transient = [](const auto& item) { return item.second == Value(kTransient); };
  std::set<std::string> saved;
  std::set<std::string> live;
  for (const auto& item : saved_.module_versions("").items()) {
    if (is_transient(item)) saved.insert(item.first);
  }
  for (const KeyEntry& entry : live_.entries()) {
    const Vertex& vertex = live_.graph().vertices[entry.vertex];
    if (vertex.kind != VertexKind::kModule || !vertex.value.is_dict()) continue;
    for (const auto& item : vertex.value.items()) {
      if (is_transient(item)) live.insert(join_keys(entry.key, item.first));
    }
  }
  std::erase_if(status_.missing, [&](const std::string& key) {
    const TensorId tensor = saved.contains(key) ? live_.tensor_at(key) : kNoId;
    return tensor != kNoId && live_.graph().tensors[tensor].traits.buffer &&
           !live_.graph().tensors[tensor].traits.unallocated;
  });
  for (auto* keys : {&status_.unused, &status_.pending})
    std::erase_if(*keys, [&](const std::string& key) { return live.contains(key); });
}

void Ledger::warn_of_lost_differences() const {
  const Graph& graph = saved_.graph();
  if (std::ranges::none_of(graph.tensors, &TensorSpec::differed)) return;
  std::vector<std::string> keys;
  for (EntryId id = 0; id < saved_.entries().size(); ++id) {
    const TensorId tensor = saved_.vertex(id).tensor;
    if (tensor != kNoId && graph.tensors[tensor].differed && used_tensors_[tensor])
      keys.push_back(quote(saved_.name(id)));
  }
  if (keys.empty()) return;
  log_warning(
      formatted("an earlier release saved only the lowest rank's of these, though they differed "
                "between the ranks: {}",
                join_first(keys, 10)));
}

void tidy_status(Status& status) {
  status.mismatched.clear();
  for (const auto& [key, reason] : status.reasons) status.mismatched.push_back(key);
  for (auto* keys :
       {&status.restored, &status.missing, &status.unused, &status.pending, &status.cast}) {
    std::ranges::sort(*keys);
    keys->erase(std::ranges::unique(*keys).begin(), keys->end());
  }
}

}  // namespace torchcairn
