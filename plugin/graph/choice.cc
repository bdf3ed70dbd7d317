#include "graph/choice.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "graph/exclusion.h"
#include "graph/renaming.h"
#include "graph/saved_view.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using Keys = KeyFunctions::Keys;

Keys unit_keys(const Graph& graph, std::string_view within, bool enters_optimizers) {
  const auto enters = [&](const Vertex& vertex) {
    return vertex.kind != VertexKind::kComposite && vertex.kind != VertexKind::kPerRank &&
           !vertex.is_annex() && (enters_optimizers || vertex.kind != VertexKind::kOptimizer);
  };
  Keys keys;
  for (const KeyEntry& entry : walk_keys(graph, {.enters = enters})) {
    if (entry.children().empty() && !graph.vertices[entry.vertex].is_annex() &&
        is_under(entry.key, within))
      keys.emplace_back(relative_key(entry.key, within));
  }
  return keys;
}

// The key and all that are above it, outermost first.
std::vector<std::string_view> lineage_of(std::string_view key) {
  std::vector<std::string_view> keys = {key};
  while (!key.empty()) keys.push_back(key = parent_key(key));
  std::ranges::reverse(keys);
  return keys;
}

// The shortest prefixes that cover the keys with this answer, and none of the others. A key above
// one of the others cannot be covered so: it is its own prefix if `may_overreach`.
Keys covering_prefixes(const Keys& keys, const std::vector<bool>& answers, bool answer,
                       bool may_overreach) {
  std::set<std::string_view> above_others;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (answers[i] == answer) continue;
    for (const std::string_view prefix : lineage_of(keys[i])) above_others.insert(prefix);
  }
  std::set<std::string_view> prefixes;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (answers[i] != answer) continue;
    const auto lineage = lineage_of(keys[i]);
    const auto free = std::ranges::find_if(
        lineage, [&](std::string_view prefix) { return !above_others.contains(prefix); });
    if (free != lineage.end() || may_overreach)
      prefixes.insert(free != lineage.end() ? *free : keys[i]);
  }
  return {prefixes.begin(), prefixes.end()};
}

// As few rules as will do, so that an object whose keys all move alike moves as a whole.
std::map<std::string, std::string> rules_between(const Keys& before, const Keys& after) {
  // For each prefix, what it becomes if all keys below it agree on that.
  std::map<std::string_view, std::optional<std::string_view>> images;
  for (size_t i = 0; i < before.size(); ++i) {
    std::optional<std::string_view> image = after[i];
    for (std::string_view prefix = before[i];; prefix = parent_key(prefix)) {
      auto& known = images.emplace(prefix, image).first->second;
      if (known != image) known.reset();
      if (prefix.empty()) break;
      const bool ends_alike =
          image && !image->empty() && last_segment(*image) == last_segment(prefix);
      image = ends_alike ? std::optional(parent_key(*image)) : std::nullopt;
    }
  }
  std::map<std::string, std::string> rules;
  for (size_t i = 0; i < before.size(); ++i) {
    std::pair<std::string_view, std::string_view> rule(before[i], after[i]);
    for (const std::string_view prefix : std::views::reverse(lineage_of(before[i]))) {
      if (const auto& image = images[prefix]) rule = {prefix, *image};
    }
    if (rule.first != rule.second) rules.emplace(rule);
  }
  // A key that stays needs a rule only to escape that of a key above it.
  const Renames moves(rules);
  for (size_t i = 0; i < before.size(); ++i) {
    if (moves.apply(before[i]) != after[i]) rules[before[i]] = after[i];
  }
  return rules;
}

// What the stars of `pattern` stand for, if it matches all of `text`. Each takes as little as it
// can.
bool capture_stars(std::string_view pattern, std::string_view text,
                   std::vector<std::string_view>& captures) {
  const size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == text;
  if (!text.starts_with(pattern.substr(0, star))) return false;
  for (size_t end = star; end <= text.size(); ++end) {
    captures.push_back(text.substr(star, end - star));
    if (capture_stars(pattern.substr(star + 1), text.substr(end), captures)) return true;
    captures.pop_back();
  }
  return false;
}

class Patterns {
 public:
  explicit Patterns(const Keys& keys) {
    for (const std::string& key : keys) {
      for (const std::string_view prefix : lineage_of(key)) prefixes_.emplace(prefix);
    }
  }

  // Replaces each pattern by the prefixes that it matches. One that matches none stays, to be
  // reported as a misspelt key is.
  Keys expand(const Keys& given) const {
    Keys found;
    for (const std::string& pattern : given) {
      const size_t before = found.size();
      if (is_pattern(pattern, "*?[")) {
        std::ranges::copy_if(prefixes_, std::back_inserter(found), [&](const std::string& key) {
          return fnmatch(pattern.c_str(), key.c_str(), 0) == 0;
        });
      }
      if (found.size() == before) found.push_back(pattern);
    }
    return found;
  }

  std::map<std::string, std::string> expand(const std::map<std::string, std::string>& given) const {
    std::map<std::string, std::string> rules;
    for (const auto& [from, to] : given) {
      if (is_pattern(from, "*")) {
        add_matches(from, to, rules);
      } else {
        rules[from] = to;
      }
    }
    return rules;
  }

 private:
  bool is_pattern(const std::string& text, std::string_view wildcards) const {
    return text.find_first_of(wildcards) != std::string::npos && !prefixes_.contains(text);
  }

  void add_matches(const std::string& from, const std::string& to,
                   std::map<std::string, std::string>& rules) const {
    const std::vector<std::string_view> parts = split(to, '*');
    if (std::ssize(parts) - 1 > std::ranges::count(from, '*')) {
      throw InvalidArgumentError(
          formatted("the new name {} has more stars than {}", quote(to), quote(from)));
    }
    bool has_match = false;
    for (const std::string& key : prefixes_) {
      std::vector<std::string_view> captures;
      if (key.empty() || !capture_stars(from, key, captures)) continue;
      std::string name(parts.empty() ? "" : parts[0]);
      for (size_t i = 1; i < parts.size(); ++i) name.append(captures[i - 1]).append(parts[i]);
      rules.emplace(key, std::move(name));
      has_match = true;
    }
    if (!has_match) throw NotFoundError("no key is renamed by the pattern " + quote(from));
  }

  std::set<std::string> prefixes_;
};

void warn_of_idle_renames(const Graph& graph, const Renames& renames) {
  std::set<std::string_view> idle;
  for (const std::string& prefix : renames.prefixes()) idle.insert(prefix);
  erase_met_prefixes(idle, walk_keys(graph));
  for (const std::string_view from : idle)
    log_warning(formatted("rename names {}, but there is no such key. It takes whole segments",
                          quote(from)));
}

KeyChoice resolve_within(std::string_view within, const KeyChoice& choice, const Graph& saved,
                         const Graph* other) {
  const auto& [select, exclude, rename, functions, has_patterns] = choice;
  KeyChoice by_prefix{select, exclude, rename};
  if (functions.empty() && !has_patterns) return by_prefix;
  Keys keys = unit_keys(saved, within, true);
  const size_t saved_count = keys.size();
  // With renaming, the other side's keys are of another kind than the user speaks of.
  const bool is_renamed = !rename.empty() || functions.rename;
  if (other != nullptr && !is_renamed) {
    const std::set<std::string> known(keys.begin(), keys.end());
    std::ranges::copy_if(unit_keys(*other, "", true), std::back_inserter(keys),
                         [&](const std::string& key) { return !known.contains(key); });
  }
  if (has_patterns) {
    const Patterns patterns(keys);
    by_prefix = {patterns.expand(select), patterns.expand(exclude), patterns.expand(rename)};
  }
  const auto leave_out = [&](const std::vector<bool>& answers, bool answer) {
    std::ranges::move(covering_prefixes(keys, answers, answer, false),
                      std::back_inserter(by_prefix.exclude));
  };
  if (functions.select) {
    const std::vector<bool> answers = functions.select(keys);
    if (std::count(answers.begin(), answers.begin() + static_cast<ptrdiff_t>(saved_count), true) ==
        0) {
      throw NotFoundError(formatted("select accepts none of the saved keys, which are {}",
                                    join_first(std::span(keys).first(saved_count), 5)));
    }
    // Leaving out the rest keeps a wanted key that only the other side has from going unnoticed.
    if (is_renamed) {
      by_prefix.select = covering_prefixes(keys, answers, true, true);
    } else {
      leave_out(answers, false);
    }
  }
  if (functions.exclude) leave_out(functions.exclude(keys), true);
  if (functions.rename) {
    keys = unit_keys(saved, within, false);
    const Selection wanted = by_prefix.selection();
    std::erase_if(keys, [&](const std::string& key) { return wanted.of(key) == Selected::kNo; });
    by_prefix.rename = rules_between(keys, functions.rename(keys));
  }
  return by_prefix;
}

}  // namespace

KeyChoice KeyChoice::resolved(const Graph& saved, const Graph* other) const {
  return resolve_within("", *this, saved, other);
}

KeyChoice KeyChoice::resolved_below(const std::string& key, const Graph& saved,
                                    const Graph* other) const {
  const KeyChoice inner =
      resolve_within(key, {{}, exclude, rename, functions, has_patterns}, saved, other);
  KeyChoice outer{.rename = {{key, ""}}};
  for (const auto& [from, to] : inner.rename) outer.rename[join_keys(key, from)] = to;
  for (const std::string& prefix : inner.exclude) outer.exclude.push_back(join_keys(key, prefix));
  for (const std::string& prefix : inner.select) outer.select.push_back(join_keys(key, prefix));
  if (outer.select.empty()) outer.select = {key};
  return outer;
}

Graph chosen_part(const Graph& graph, const KeyChoice& choice) {
  if (!choice.exclude.empty()) {
    refuse_idle("exclude", idle_prefixes(choice.exclude, graph, walk_keys(graph)));
    if (choice.selection().of("") == Selected::kNo)
      throw InvalidArgumentError("exclude leaves nothing of the checkpoint");
  }
  Graph part = select_part(graph, choice.selection());
  if (choice.rename.empty()) return part;
  const Renames renames(choice.rename);
  warn_of_idle_renames(graph, renames);
  return with_new_keys(part, renames);
}

}  // namespace torchcairn
