#include "manager/series.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/background.h"
#include "checkpoint/native_source.h"
#include "format/commit.h"
#include "format/exposure.h"
#include "format/names.h"
#include "graph/keys.h"
#include "group/operation.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

bool is_marker(const FileInfo& entry) {
  const std::optional<std::string> id = save_id_of(entry.name);
  return id && entry.name == marker_name(*id);
}

// "checkpoint-" for "checkpoint-500". Nothing if the name ends in no number.
std::optional<std::string> before_number(std::string_view name) {
  const size_t size = name.find_last_not_of("0123456789") + 1;
  return size == name.size() ? std::nullopt : std::optional(std::string(name.substr(0, size)));
}

// Each tensor goes to the rank that has the least so far.
void verify_share(const Location& checkpoint, const GroupOperation& operation,
                  const IoOptions& options) {
  NativeSource source(checkpoint);
  if (operation.size() == 1) {
    source.verify(options);
    return;
  }
  if (operation.rank() == 0) {
    source.manifest().verify_sections();
    for (const AssetFile& asset : source.assets()) source.stream_asset(asset, [](auto) {});
  }
  const Graph& graph = source.graph_by_rank();
  const std::vector<KeyEntry> entries = walk_keys(graph);
  const auto keys = tensor_keys(graph, entries);
  std::vector<uint64_t> loads(operation.size());
  std::vector<ReadRequest> requests;
  for (TensorId tensor = 0; tensor < keys.size(); ++tensor) {
    const auto idlest = std::ranges::min_element(loads);
    *idlest += graph.tensors[tensor].stored_bytes();
    if (idlest - loads.begin() != operation.rank()) continue;
    requests.push_back(
        {tensor, keys[tensor].value_or(""), nullptr, whole_blocks(graph.tensors[tensor].shape)});
  }
  source.read(requests, options);
}

void remove_and_log(const Location& path, bool everything) {
  try {
    remove_checkpoint(path, everything);
    log_info("pruned " + path.path());
  } catch (const StorageError& error) {
    log_warning(formatted("could not prune {}: {}", path.quoted(), error.message()));
  }
}

}  // namespace

std::string_view standing_name(Standing standing) {
  constexpr std::array kNames = {"absent", "unfinished", "foreign", "committed"};
  return kNames.at(static_cast<size_t>(standing));
}

Standing standing_of(const Location& path, const std::string& marker) {
  const std::optional<FileInfo> info = path.stat();
  if (!info) return Standing::kAbsent;
  if (!info->is_directory) return marker.empty() ? Standing::kForeign : Standing::kAbsent;
  const std::vector<FileInfo> files = path.list();
  if (std::ranges::count(files, kManifestName, &FileInfo::name) > 0) return Standing::kCommitted;
  const auto ours = std::ranges::count_if(
      files, [](const FileInfo& file) { return save_id_of(file.name).has_value(); });
  // Data without a save under way is a checkpoint that has lost its manifest, and whatever else is
  // there is what it had exposed.
  if (ours > 0 && std::ranges::none_of(files, is_marker)) return Standing::kUnfinished;
  const bool is_foreign = marker.empty() ? std::ssize(files) > ours
                                         : std::ranges::count(files, marker, &FileInfo::name) > 0;
  return is_foreign ? Standing::kForeign : Standing::kUnfinished;
}

void remove_checkpoint(const Location& path, bool everything) {
  const std::optional<FileInfo> info = path.stat();
  if (!info) return;
  if (info->is_link || !info->is_directory) {
    if (info->is_link || everything) path.fs().remove(path.path());
    return;
  }
  withdraw_exposed(path);
  delete_checkpoint(path);
  if (everything) remove_tree(path);
}

std::optional<Series> Series::guess(const Location& directory) {
  std::set<std::optional<std::string>> prefixes;
  std::set<std::string> suffixes;
  for (const FileInfo& file : directory.list()) {
    if (!file.is_directory || !(directory / file.name / kManifestName).stat()) continue;
    prefixes.insert(before_number(file.name));
    suffixes.insert(file.name.substr(std::min(file.name.rfind('.'), file.name.size())));
  }
  if (prefixes.empty()) return std::nullopt;
  if (prefixes.size() == 1 && *prefixes.begin()) return Series(directory, {*prefixes.begin()});
  return Series(directory, {.suffix = suffixes.size() == 1 ? *suffixes.begin() : ""});
}

std::vector<SeriesEntry> Series::entries() const {
  const std::string prefix = names_.prefix.value_or("");
  std::vector<SeriesEntry> found;
  for (const FileInfo& file : directory_.list()) {
    std::string_view middle = file.name;
    if (!middle.starts_with(prefix)) continue;
    middle.remove_prefix(prefix.size());
    if (!middle.ends_with(names_.suffix)) continue;
    middle.remove_suffix(names_.suffix.size());
    SeriesEntry entry{.name = file.name, .time = file.modified};
    if (names_.prefix && before_number(middle) == "") entry.number = parse_int(middle);
    if (names_.prefix ? !entry.number : file.is_link) continue;
    entry.standing = standing_of(directory_ / file.name, names_.marker);
    try {
      if (entry.standing == Standing::kCommitted) {
        entry.time = entry.summary.emplace(ManifestReader(directory_ / file.name).summary()).time;
      }
    } catch (const NotFoundError&) {
      continue;  // It has just been pruned.
    } catch (const CorruptionError&) {
      entry.summary.reset();
    }
    if (entry.standing != Standing::kAbsent) found.push_back(std::move(entry));
  }
  std::ranges::sort(found, {}, [](const SeriesEntry& entry) {
    return std::tie(entry.number, entry.time, entry.name);
  });
  return found;
}

std::optional<std::string> Series::latest(const RestoreOptions& options) const {
  const auto operation = [&](const Location& subject) {
    return GroupOperation(options.group, "resume from " + subject.quoted(), options.timeout);
  };
  const Value candidates = operation(directory_).from_first(Round::kLast, [&] {
    finish_background_saves();
    const std::vector<SeriesEntry> found = entries();
    Value::List rows;
    for (const SeriesEntry& entry : std::views::reverse(found)) {
      if (entry.standing != Standing::kUnfinished) {
        rows.push_back(Value::list({entry.name, entry.standing == Standing::kForeign}));
      } else if (rows.empty()) {
        log_warning(formatted("passing over {}, which was never finished",
                              (directory_ / entry.name).quoted()));
      }
    }
    return Value::list(std::move(rows));
  });
  for (const Value& row : candidates.as_list()) {
    const Location checkpoint = directory_ / row.as_list()[0].as_string();
    if (row.as_list()[1].as_bool()) return checkpoint.path();
    GroupOperation checking = operation(checkpoint);
    try {
      checking.all(Round::kLast, [&] { verify_share(checkpoint, checking, options.io); });
      return checkpoint.path();
    } catch (const CorruptionError& error) {
      if (&row == &candidates.as_list().back()) {
        throw CorruptionError(formatted("no checkpoint in {} is sound. The oldest: {}",
                                        directory_.quoted(), error.message()));
      }
      log_warning(formatted("passing over {}: {}", checkpoint.quoted(), error.message()));
    }
  }
  return std::nullopt;
}

void Series::prune(const std::string& newest, std::optional<int64_t> keep,
                   const std::vector<std::string>& spare) const {
  std::vector<SeriesEntry> found = entries();
  const auto own = std::ranges::find(found, newest, &SeriesEntry::name);
  if (own == found.end() || !own->summary) {
    throw InvalidArgumentError(formatted("nothing was pruned, since {} is no committed checkpoint",
                                         (directory_ / newest).quoted()));
  }
  const auto beyond = found.end() - (own + 1);
  std::rotate(found.begin(), own + 1, found.end());
  int64_t finished = std::ranges::count_if(
      found, [](const SeriesEntry& entry) { return entry.standing != Standing::kUnfinished; });
  const bool is_full = keep && finished >= *keep;
  bool is_behind_all_kept = true;
  for (const SeriesEntry& entry : found) {
    const Location path = directory_ / entry.name;
    const bool is_beyond = &entry - found.data() < beyond;
    if (entry.name == newest || std::ranges::count(spare, entry.name) > 0) continue;
    if (entry.standing == Standing::kUnfinished) {
      // One that is further on and has no marker may be a copy that is still arriving.
      if (!is_beyond || std::ranges::any_of(path.list(), is_marker))
        remove_and_log(path, is_full && is_behind_all_kept && !is_beyond);
    } else if (keep && finished > *keep) {
      remove_and_log(path, /*everything=*/true);
      --finished;
    } else {
      is_behind_all_kept &= is_beyond;
    }
  }
}

}  // namespace torchcairn
