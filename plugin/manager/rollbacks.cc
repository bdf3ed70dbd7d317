#include "manager/rollbacks.h"

#include <algorithm>
#include <map>
#include <set>

namespace torchcairn {
namespace {

bool is_from_first_release(const HistoryEntry& entry) {
  return entry.summary.record && entry.record.directory_hash.empty();
}

// Its records list sequences, and only the latest is heard.
void apply_first_release(std::span<HistoryEntry* const> by_sequence) {
  std::vector<HistoryEntry*> entries;
  std::ranges::copy_if(by_sequence, std::back_inserter(entries),
                       [](const HistoryEntry* entry) { return is_from_first_release(*entry); });
  std::set<uint64_t> ever_listed;
  for (const HistoryEntry* entry : entries)
    ever_listed.insert(entry->record.superseded.begin(), entry->record.superseded.end());
  for (HistoryEntry* entry : entries) {
    const uint64_t sequence = entry->record.sequence;
    entry->contested = ever_listed.contains(sequence);
    entry->superseded = std::ranges::count(entries.back()->record.superseded, sequence) > 0;
  }
}

}  // namespace

void apply_rollbacks(std::span<HistoryEntry> entries) {
  const auto is_involved = [](const HistoryEntry& it) {
    return it.contested || it.superseded || !it.record.rolled_back.empty() ||
           !it.record.superseded.empty();
  };
  if (std::ranges::none_of(entries, is_involved)) return;
  std::vector<HistoryEntry*> by_sequence;
  std::map<std::string, HistoryEntry*> by_commit;
  for (HistoryEntry& entry : entries) {
    entry.superseded = entry.contested = false;
    if (!entry.readable) continue;
    by_sequence.push_back(&entry);
    by_commit[entry.commit_name()] = &entry;
  }
  std::ranges::stable_sort(by_sequence, {},
                           [](const HistoryEntry* entry) { return entry->record.sequence; });
  apply_first_release(by_sequence);
  const auto mark = [&](const std::vector<std::string>& commits, bool superseded) {
    for (const std::string& commit : commits) {
      const auto named = by_commit.find(commit);
      if (named == by_commit.end()) continue;
      named->second->superseded = superseded;
      named->second->contested |= superseded;
    }
  };
  for (const HistoryEntry* entry : by_sequence) {
    mark(entry->record.rolled_back, true);
    mark(entry->record.reinstated, false);
  }
}

void record_rollbacks(const History& history, const std::optional<Position>& parent,
                      StepRecord& record) {
  const std::string own_name = Position{record.step, record.recovery}.directory_name();
  for (const HistoryEntry& entry : history.entries()) {
    const bool is_plain = entry.position <= parent && !entry.superseded && !entry.contested;
    if (is_plain || !entry.readable || entry.position.directory_name() == own_name) continue;
    if (entry.position > parent || (entry.superseded && entry.position != parent)) {
      record.rolled_back.push_back(entry.commit_name());
    } else if (entry.contested) {
      record.reinstated.push_back(entry.commit_name());
    }
  }
}

}  // namespace torchcairn
