#include "torchcairn/status.h"

#include <algorithm>

#include "base/language.h"
#include "base/text.h"
#include "graph/keys.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using Rename = std::pair<std::string, std::string>;

// What is left of two keys without the segments that both end in, if there are any.
std::optional<Rename> differing_prefixes(std::string_view saved, std::string_view live) {
  const size_t full_size = saved.size();
  while (!saved.empty() && !live.empty() && last_segment(saved) == last_segment(live)) {
    saved = parent_key(saved);
    live = parent_key(live);
  }
  return saved.size() == full_size ? std::nullopt : std::optional(Rename(saved, live));
}

std::string row(std::string_view label, const std::vector<std::string>& keys, size_t shown) {
  std::string text(label);
  const std::string count = std::to_string(keys.size());
  text.append(std::max<size_t>(17, text.size() + count.size() + 1) - text.size() - count.size(),
              ' ');
  return formatted("{}{}{}\n", text, count,
                   shown > 0 && !keys.empty() ? "  " + printable(join_first(keys, shown)) : "");
}

void require_of(const Status& status, bool holds, std::string_view complaint) {
  if (!holds) throw MismatchError(formatted("{}\n{}", complaint, status.to_string()));
}

}  // namespace

const Status& Status::assert_consumed() const {
  require_of(*this, is_complete(), "the checkpoint and the live state differ:");
  return *this;
}

const Status& Status::assert_existing_objects_matched() const {
  require_of(*this, missing.empty() && mismatched.empty(), "some live state was not restored:");
  return *this;
}

const Status& Status::assert_nontrivial_match() const {
  require_of(*this, !restored.empty(), "nothing was restored:");
  return *this;
}

std::optional<Rename> Status::suggested_rename() const {
  // The right rename explains most of a sample of the missing keys; chance ones explain a few.
  constexpr size_t kSample = 8;
  const auto look_alike = [&](const std::string& saved, const std::string& live) {
    const auto first = shapes.find(saved);
    const auto second = shapes.find(live);
    return first == shapes.end() || second == shapes.end() || first->second == second->second;
  };
  std::map<Rename, size_t> votes;
  for (size_t i = 0; i < missing.size(); i += missing.size() / kSample + 1) {
    for (const std::string& saved : unused) {
      const auto rename = differing_prefixes(saved, missing[i]);
      if (rename && look_alike(saved, missing[i])) ++votes[*rename];
    }
  }
  const auto best = std::ranges::max_element(votes, {}, [](const auto& vote) {
    return std::pair(vote.second, -std::ssize(vote.first.first) - std::ssize(vote.first.second));
  });
  if (best == votes.end()) return std::nullopt;
  const Renames renames({best->first});
  const size_t paired = std::ranges::count_if(unused, [&](const std::string& key) {
    const std::string live = renames.apply(key);
    return std::ranges::binary_search(missing, live) && look_alike(key, live);
  });
  // Moving a prefix that restored something would break that.
  const bool in_use = std::ranges::any_of(
      restored, [&](const std::string& key) { return is_under(key, best->first.first); });
  // Among several keys, a single pair is likely to be chance.
  const size_t fewer = std::min(missing.size(), unused.size());
  // So are two heads of one shape, where the rest has matched and each side has more besides.
  const bool are_heads = restored.size() > paired && paired < fewer;
  if (in_use || are_heads || 2 * paired < fewer || (paired == 1 && fewer > 1)) return std::nullopt;
  return best->first;
}

std::string Status::to_string() const {
  constexpr size_t kKeysShown = 6;
  constexpr size_t kReasonsShown = 100;
  std::string text = row("restored", restored, 0);
  if (!cast.empty()) text += row("cast", cast, kKeysShown);
  if (!missing.empty()) text += row("missing", missing, kKeysShown);
  if (!unused.empty()) text += row("unused", unused, kKeysShown);
  if (!pending.empty()) text += row("pending", pending, kKeysShown);
  if (!mismatched.empty()) text += row("mismatched", mismatched, 0);
  size_t shown = 0;
  for (const auto& [key, reason] : reasons) {
    if (++shown > kReasonsShown) {
      text += formatted("  and {} more\n", reasons.size() - kReasonsShown);
      break;
    }
    text += formatted("  {}: {}\n", key.empty() ? "the state" : printable(key), reason);
  }
  if (const auto rename = suggested_rename()) {
    const std::string from = literal_text(rename->first);
    const std::string to = literal_text(rename->second);
    text += formatted(
        "The two sides differ by a prefix. Try {}\n",
        spelt("rename={" + from + ": " + to + "}", ".rename = {{" + from + ", " + to + "}}"));
  }
  text.pop_back();
  return text;
}

}  // namespace torchcairn
