#include "restore/restore.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/dtype.h"
#include "base/language.h"
#include "base/limits.h"
#include "base/text.h"
#include "engine/range_check.h"
#include "graph/exclusion.h"
#include "layout/box.h"
#include "live/state_check.h"
#include "restore/prepared_restore.h"
#include "restore/shared_memory.h"

namespace torchcairn {
namespace {

// Even without `strict`: an optimizer whose slots are gone would look like a new one.
void check_none_trimmed(const Source& source, const Graph& live, const KeyChoice& keys) {
  for (const std::string& key : source.summary().trimmed) {
    if (keys.selection().of(key) == Selected::kNo ||
        !idle_prefixes({Renames(keys.rename).apply(key)}, live,
                       walk_keys(live, {.choose_rank = own_rank}))
             .empty())
      continue;
    throw MismatchError(formatted(
        "{} cannot be resumed, since {} has been trimmed from it. Resume from a step that is "
        "whole, or exclude that key to start it afresh",
        quote(source.path()), key_text(key)));
  }
}

MatchedRestore match_opened(OpenedRestore opened, const RestoreRequest& request) {
  const RestoreOptions& options = request.options;
  Source& source = *opened.source;
  KeyChoice keys = request.keys().resolved(source.graph(), &opened.live->graph);
  check_none_trimmed(source, opened.live->graph, keys);
  if (options.strict) source.check_readable(keys.selection());
  for (const auto& [key, reason] : source.stand_ins()) keys.exclude.push_back(key);
  MatchOptions matching{.selection = keys.selection(),
                        .renames = Renames(keys.rename),
                        .within = request.within,
                        .cast = options.cast,
                        .casts_floats = request.casts_floats,
                        .by_name = request.by_name,
                        .predates_annexes = source.summary().producer == "torchcairn 0.1.0",
                        .rank = options.group ? options.group->rank() : request.rank,
                        .world_size = options.group ? options.group->size() : request.world_size,
                        .is_collective = options.group != nullptr,
                        .same_contents = [&](TensorId a, TensorId b) {
                          return same_contents(source, a, b, options.io);
                        }};
  const LiveState& live = *opened.live;
  Match found = match(source.graph_by_rank(), live.graph, live.parameters, matching);
  matching.clashes = find_clashes(found, live, source, request);
  if (!matching.clashes.empty())
    found = match(source.graph_by_rank(), live.graph, live.parameters, matching);
  const Selection checked({}, request.checked_exclusions);
  std::erase_if(found.idle_exclusions, [&](const std::string& prefix) {
    return !request.within.empty() || checked.of(prefix) == Selected::kNo;
  });
  if (request.review) request.review(found);
  return {std::move(opened), std::move(found),
          request.functions.empty() ? std::nullopt : std::optional(std::move(keys))};
}

// For casts that nobody has asked for. It reads the tensors once more, so it leaves out the types
// with float32's range.
void check_casts_fit(const MatchedRestore& matched, const IoOptions& io) {
  Source& source = *matched.source;
  std::optional<KeyIndex> keys;
  Scratch scratch;
  for (const TensorRead& read : matched.match.reads) {
    const TensorSpec& spec = source.graph().tensors[read.saved];
    const size_t element = element_size(spec.stored_dtype);
    const bool is_small = read.dtype == DType::kFloat16 || element_size(read.dtype) == 1;
    if (!is_small || !is_floating(read.dtype) || read.dtype == spec.stored_dtype) continue;
    if (!keys) keys.emplace(source.graph());
    const Sharding* sharding = matched.sharding_of(read);
    const size_t room = std::min(io.memory_budget / 2, 32 * kMiB);
    for (const Block& block : sharding != nullptr ? sharding->blocks : whole_blocks(spec.shape)) {
      for_each_slab(block.box, static_cast<int64_t>(room / element), [&](const Box& slab) {
        std::byte* const memory = scratch.reserve(room);
        HostArray array(memory, spec.stored_dtype, slab.shape);
        const std::string_view key = keys->key_of(read.saved);
        const ReadRequest request{read.saved, key, &array, {{slab, whole(slab.shape).origin}}};
        source.read({&request, 1}, {.memory_budget = io.memory_budget, .threads = io.threads});
        check_none_overflows(key, {memory, volume(slab.shape) * element}, spec.stored_dtype,
                             read.dtype);
      });
    }
  }
}

// Keeps the items of `common` that are in `other` too.
void keep_common(Value::List& common, const Value& other) {
  std::set<std::string> present;
  for (const Value& item : other.as_list()) present.insert(item.to_string());
  std::erase_if(common, [&](const Value& item) { return !present.contains(item.to_string()); });
}

// The ranks must read the same save. A key is unused only if no rank uses it, as when each is a
// stage of a pipeline.
MatchedRestore agree(GroupOperation& operation, const std::function<MatchedRestore()>& match_own,
                     bool broadcast) {
  if (operation.size() == 1) return match_own();
  MatchedRestore matched;
  Status& status = matched.match.status;
  const auto offer = [&] {
    matched = match_own();
    std::set<TensorId> replicas;
    for (const TensorRead& read : matched.match.reads) {
      if (broadcast && matched.is_replica(read)) replicas.insert(read.saved);
    }
    return Value::list({matched.source->summary().save_id, Value::list_of(status.unused),
                        Value::list_of(replicas), Value::list_of(matched.match.idle_exclusions)});
  };
  std::array<Value::List, 3> lists;  // What all ranks have of each.
  const auto take = [&](int rank, const Value& message) {
    const Value::List& parts = message.as_list();
    if (parts[0] != Value(matched.source->summary().save_id)) {
      throw ReplacedError(
          formatted("ranks 0 and {} opened different checkpoints. Give all ranks the same path, "
                    "and do not replace it during the restore",
                    rank));
    }
    for (size_t i = 0; i < lists.size(); ++i) {
      if (rank == 0) lists.at(i) = parts[i + 1].as_list();
      keep_common(lists.at(i), parts[i + 1]);
    }
  };
  const auto decide = [&] {
    return Value::list({Value::list(lists[0]), Value::list(lists[1]), Value::list(lists[2])});
  };
  const auto common = operation.exchange<Value, Value>(
      Round::kMore, {.offer = offer, .take = take, .decide = decide});

  status.unused.clear();
  for (const Value& key : common.as_list()[0].as_list()) status.unused.push_back(key.as_string());
  std::erase_if(status.pending, [&](const std::string& key) {
    return !std::ranges::binary_search(status.unused, key);
  });
  std::erase_if(matched.match.idle_exclusions, [&](const std::string& prefix) {
    return std::ranges::count(common.as_list()[2].as_list(), Value(prefix)) == 0;
  });
  for (const Value& id : common.as_list()[1].as_list()) matched.replicas[id.as_int()] = {};
  choose_readers(matched.replicas, matched.source->graph(), operation.size());
  return matched;
}

// The first optimizer that has a whole group among `keys`, although others of its keys match.
std::optional<std::string> optimizer_with_group(const Status& status,
                                                const std::vector<std::string>& keys,
                                                std::string_view ending) {
  for (const std::string& key : keys) {
    if (!key.ends_with(ending)) continue;
    const std::string_view groups =
        parent_key(std::string_view(key.data(), key.size() - ending.size()));
    const auto is_its = [&](const std::string& other) { return is_under(other, groups); };
    if (last_segment(groups) == "param_groups" && std::ranges::any_of(status.restored, is_its))
      return key_text(parent_key(groups));
  }
  return std::nullopt;
}

std::string mismatch_advice(const Status& status, const RestoreOptions& options) {
  const auto only_saved = optimizer_with_group(status, status.unused, ".lr");
  const auto only_live = optimizer_with_group(status, status.missing, "");
  if (only_saved && !only_live && status.missing.empty()) {
    return formatted(
        "{} was saved with a parameter group that the live one lacks. If it was added "
        "with add_param_group(), add it again before you restore",
        *only_saved);
  }
  if (only_live && !only_saved && status.unused.empty()) {
    return formatted(
        "{} has a parameter group that was not saved. Restore before you call "
        "add_param_group(), or use {} to start that group afresh",
        *only_live, flag_text("strict", false));
  }
  const auto rename = status.suggested_rename();
  std::optional<std::string> whole_object;
  if (rename && rename->second.empty()) whole_object = rename->first;
  if (options.select.size() == 1 && options.rename.empty() && status.restored.empty() &&
      status.missing.empty() && status.mismatched.empty()) {
    whole_object = options.select[0];
  }
  if (!whole_object) {
    return formatted("Use select to restore a part, or {} to restore what matches",
                     flag_text("strict", false));
  }
  const std::string name = literal_text(*whole_object);
  return formatted("If the live state is what was saved as {}, pass {} with {}",
                   quote(*whole_object), spelt("{" + name + ": state}", "{{" + name + ", state}}"),
                   select_text(*whole_object));
}

void check_complete(const MatchedRestore& matched, const RestoreRequest& request) {
  if (request.accepts(matched.match.status)) return;
  const RestoreOptions& options = request.options;
  throw MismatchError(formatted("{} does not match the live state, which is unchanged:\n{}\n{}",
                                quote(matched.source->path()), mismatch_table(matched.match.status),
                                mismatch_advice(matched.match.status, options)));
}

}  // namespace

bool RestoreRequest::accepts(const Status& status) const {
  return !options.strict || (status.missing.empty() && status.mismatched.empty() &&
                             (allows_unused || status.unused.empty()));
}

void RestoreRequest::set_keys(KeyChoice keys) {
  options.select = std::move(keys.select);
  options.exclude = std::move(keys.exclude);
  options.rename = std::move(keys.rename);
  functions = std::move(keys.functions);
  has_patterns = keys.has_patterns;
}

Restored restore_state(const SourceOpener& open, const std::function<const LiveState&()>& describe,
                       const RestoreRequest& request) {
  const RestoreOptions& options = request.options;
  GroupOperation operation(options.group, "restore", options.timeout);
  MatchedRestore matched = agree(
      operation, [&] { return match_opened({&describe(), open()}, request); }, options.broadcast);
  const auto check = [&] {
    refuse_idle("exclude", matched.match.idle_exclusions, kAdviceForIdleExclusions);
    check_complete(matched, request);
    if (request.check)
      request.check(*matched.source, matched.keys.value_or(request.keys()), matched.match.status);
  };
  if (request.fetch) {
    operation.all(Round::kMore, check);
    request.fetch(operation, [&] { return matched.needs_of(operation.rank()); });
  }
  std::optional<PreparedRestore> prepared;
  operation.all(Round::kMore, [&] {
    check();
    if (request.casts_floats && !options.cast) check_casts_fit(matched, options.io);
    prepared.emplace(std::move(matched), request, operation.rank());
  });
  return std::move(*prepared).read(operation, options.io);
}

void apply_together(const RestoreOptions& options, const std::function<void()>& apply) {
  GroupOperation(options.group, "end of the restore", options.timeout).all(Round::kLast, apply);
}

std::string mismatch_table(Status status) {
  status.pending.clear();
  std::string table = status.to_string();
  return table.replace(0, table.find(' '), "matching");
}

std::string refusal_text(std::string_view key, std::string_view cause) {
  return formatted("{} did not accept what was saved ({}). {}", key_text(key), cause,
                   kPartlyWritten);
}

}  // namespace torchcairn
