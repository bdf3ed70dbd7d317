#include "interop/runs/trim.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "format/receipts.h"
#include "format/removal.h"
#include "format/save_files.h"
#include "graph/exclusion.h"
#include "interop/address.h"
#include "interop/runs/rewrite.h"
#include "run/bases.h"

namespace torchcairn {
namespace {

struct Cut {
  Location step;
  std::vector<std::string> keys;
  uint64_t bytes = 0;
};

// What the run may have to resume from: its latest point and step, and the last that is finite.
std::set<const Step*> steps_to_spare(const History& history) {
  return {history.latest(), history.to_read(), last_finite_step(history.entries())};
}

// The older steps are all that a run can fall back to.
void check_sound(const Location& run, const Step& step, const IoOptions& io) {
  try {
    NativeSource(run / step.name)
        .verify({.memory_budget = io.memory_budget, .threads = io.threads});
  } catch (const ReplacedError&) {
    return;  // The run has gone on, and has a later one.
  } catch (const CorruptionError& error) {
    throw CorruptionError(
        formatted("nothing was trimmed, since the run could not resume from {}: {}",
                  step.to_string(), error.message()));
  }
}

// The names of the steps that rest on another, or that another rests on.
std::set<std::string> chained_steps(const History& history) {
  const Bases bases(history.entries());
  std::set<std::string> names;
  for (const Step& step : history.entries()) {
    if (const Step* base = bases.of(step)) names.insert({step.name, base->name});
  }
  return names;
}

Location unless_chained(const Location& step) {
  const bool may_be = has_manifest(step) && ManifestReader(step).summary().record;
  if (!may_be || !chained_steps(History::survey(step.directory())).contains(step.name()))
    return step;
  throw InvalidArgumentError(
      formatted("{} is a delta or the base of one, so it cannot be trimmed. Convert it with "
                "--exclude instead",
                step.quoted()));
}

std::vector<Location> steps_to_trim(const std::string& path, const TrimOptions& options) {
  const Location location = Location::resolve(path);
  std::vector<Location> steps;
  for (const std::string& step : options.steps)
    steps.push_back(unless_chained(locate({path, step}).location));
  if (!steps.empty()) return steps;
  if (has_manifest(location)) return {unless_chained(location)};
  const History history = History::scan(location);
  if (history.entries().empty())
    throw NotFoundError(
        formatted("{} is neither a run nor a checkpoint of torchcairn's", location.quoted()));
  const std::set<const Step*> spared = steps_to_spare(history);
  const std::set<std::string> chained = chained_steps(history);
  if (!chained.empty())
    log_warning(formatted("{} steps of {} are not trimmed, since they are deltas or their bases",
                          chained.size(), location.quoted()));
  for (const Step& step : history.entries()) {
    if (step.standing != Standing::kCommitted) continue;
    if (step.is_file) {
      throw UnsupportedError(formatted(
          "{} is a torch.save file, which cannot be trimmed. Convert it with --exclude instead",
          (location / step.name).quoted()));
    }
    if (spared.contains(&step)) {
      check_sound(location, step, options.io);
    } else if (step.readable && !chained.contains(step.name) &&
               !(location / step.name).stat().value_or(FileInfo()).is_link) {
      steps.push_back(location / step.name);
    }
  }
  return steps;
}

// A live run prunes as it goes.
void unless_pruned(const Location& step, const TrimOptions& options,
                   const std::function<void()>& work) {
  try {
    work();
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError&) {
    if (!options.steps.empty() || has_manifest(step)) throw;
  }
}

std::vector<Cut> plan_cuts(const std::string& path, const TrimOptions& options,
                           uint64_t& bytes_to_read) {
  std::vector<Cut> cuts;
  std::optional<std::set<std::string>> idle;
  for (const Location& step : steps_to_trim(path, options)) {
    unless_pruned(step, options, [&] {
      NativeSource source(step);
      const Graph& graph = source.graph();
      std::vector<std::string> keys = options.keys.resolved(graph).exclude;
      const std::vector<std::string> absent = idle_prefixes(keys, graph, walk_keys(graph));
      const Selection rest({}, source.summary().trimmed);
      if (!idle) idle.emplace(absent.begin(), absent.end());
      std::erase_if(*idle, [&](const std::string& key) {
        const bool may_be_gone = key.find('*') != std::string::npos ? !rest.exclusions().empty()
                                                                    : rest.of(key) == Selected::kNo;
        return may_be_gone || std::ranges::count(absent, key) == 0;
      });
      keys = Selection(keys).prefixes();
      std::erase_if(keys,
                    [&](const std::string& key) { return std::ranges::count(absent, key) > 0; });
      // What a trim that was killed has left.
      if (!options.dry_run && !source.summary().trimmed.empty()) remove_strays(step);
      if (keys.empty()) return;
      cuts.push_back({step, keys, bytes_under(source, keys)});
      bytes_to_read += source.summary().tensor_bytes - cuts.back().bytes;
    });
  }
  if (idle) refuse_idle("exclude", {idle->begin(), idle->end()});
  return cuts;
}

// A pruner that meets the new files leaves them, and their directory.
void apply_cut(NativeSource& source, const Cut& cut, SharedFiles& shared, const IoOptions& io) {
  const std::string& save_id = source.summary().save_id;
  const auto finish_pruning = [&] {
    const auto is_of_step = [&](const auto& save) {
      return NodeLine::branch_of(save.first) == NodeLine::branch_of(save_id);
    };
    if (!has_manifest(cut.step) && std::ranges::all_of(list_saves(cut.step), is_of_step))
      delete_checkpoint(cut.step);
  };
  try {
    rewrite(source, {cut.step, save_id, cut.keys, &shared, io});
  } catch (const CheckpointError&) {
    finish_pruning();
    throw;
  }
  finish_pruning();
}

}  // namespace

std::vector<std::pair<std::string, uint64_t>> trim(const std::string& path,
                                                   const TrimOptions& options) {
  if (options.keys.exclude.empty() && !options.keys.functions.exclude)
    throw InvalidArgumentError("name the keys to take out with exclude");
  uint64_t bytes_to_read = 0;
  const std::vector<Cut> cuts = plan_cuts(path, options, bytes_to_read);
  if (options.io.expect) options.io.expect(bytes_to_read);
  std::vector<std::pair<std::string, uint64_t>> trimmed;
  SharedFiles shared;
  for (const Cut& cut : cuts) {
    unless_pruned(cut.step, options, [&] {
      NativeSource source(cut.step);
      if (!options.dry_run) apply_cut(source, cut, shared, options.io);
      trimmed.emplace_back(cut.step.path(), cut.bytes);
    });
  }
  return trimmed;
}

}  // namespace torchcairn
