#include "run/series.h"

#include <ranges>

#include "base/log.h"
#include "base/text.h"
#include "format/receipts.h"
#include "format/removal.h"
#include "group/operation.h"
#include "restore/native_source.h"
#include "save/background.h"

namespace torchcairn {
namespace {

void verify_share(const Location& checkpoint, const GroupOperation& operation,
                  const IoOptions& options) {
  NativeSource source(checkpoint);
  if (operation.rank() == 0) {
    source.manifest().verify_sections();
    for (const AssetFile& asset : source.assets()) source.stream_asset(asset, [](auto) {});
  }
  const Graph& graph = source.graph_by_rank();
  const ReadPlan plan =
      ReadPlan::of_everything(graph).share_of(graph, operation.rank(), operation.size());
  source.read(plan.requests, options);
}

void remove_and_log(const Location& path, bool everything) {
  try {
    remove_checkpoint(path, everything);
    log_info("pruned " + path.path());
  } catch (const StorageError& error) {
    log_warning(formatted("could not prune {}: {}", path.quoted(), error.message()));
  }
}

// Whether `path` has files of ours, and they say that nobody needs them.
bool is_crashed_save(const Location& path) {
  return !may_be_arriving(path) && !remove_strays(path, {.dry_run = true}).empty();
}

}  // namespace

std::vector<Step> Series::entries() const {
  const History history = History::scan(directory_, naming_);
  std::vector<Step> all = history.entries();
  std::ranges::copy(history.unfinished(), std::back_inserter(all));
  std::ranges::sort(all, {}, [&](const Step& it) {
    return std::tuple(naming_.is_by_time() ? 0 : it.position.step, it.summary.time, it.name);
  });
  return all;
}

std::optional<std::string> Series::latest(const RestoreOptions& options) const {
  const auto operation = [&](const Location& subject) {
    return GroupOperation(options.group, "resume from " + subject.quoted(), options.timeout);
  };
  const Value listed = operation(directory_).from_first(Round::kLast, [&] {
    finish_background_saves();
    History::clear_stale_caches(directory_, naming_);
    const std::vector<Step> found = entries();
    Value::List finished;
    for (const Step& step : std::views::reverse(found)) {
      if (step.standing != Standing::kUnfinished) {
        finished.push_back(step.to_value());
      } else if (finished.empty()) {
        log_warning(formatted("passing over {}, which was never finished",
                              (directory_ / step.name).quoted()));
      }
    }
    return Value::list(std::move(finished));
  });
  std::vector<Step> steps;
  std::ranges::transform(listed.as_list(), std::back_inserter(steps), Step::of_value);
  const Step* sound = first_sound(directory_, steps, [&](const Step& step) {
    if (step.standing == Standing::kForeign) return true;
    GroupOperation checking = operation(directory_ / step.name);
    checking.all(Round::kLast, [&] { verify_share(directory_ / step.name, checking, options.io); });
    return true;
  });
  return sound == nullptr ? std::nullopt : std::optional((directory_ / sound->name).path());
}

void Series::prune(const std::string& newest, std::optional<int64_t> keep,
                   std::vector<std::string> spare) const {
  std::vector<Step> found = entries();
  const auto own = std::ranges::find(found, newest, &Step::name);
  if (own == found.end() || !own->readable) {
    throw InvalidArgumentError(formatted("nothing was pruned, since {} is no committed checkpoint",
                                         (directory_ / newest).quoted()));
  }
  spare.push_back(newest);
  if (const Step* finite = last_finite_step({found.begin(), own + 1}))
    spare.push_back(finite->name);
  const auto beyond = found.end() - (own + 1);
  std::rotate(found.begin(), own + 1, found.end());
  int64_t finished =
      std::ssize(found) - std::ranges::count(found, Standing::kUnfinished, &Step::standing);
  const bool is_full = keep && finished >= *keep;
  bool is_behind_all_kept = true;
  for (const Step& step : found) {
    const Location path = directory_ / step.name;
    const bool is_beyond = &step - found.data() < beyond;
    if (std::ranges::count(spare, step.name) > 0) continue;
    if (step.standing == Standing::kUnfinished) {
      // One that is further on may be a copy that is still arriving.
      if (!is_beyond || is_crashed_save(path))
        remove_and_log(path, is_full && is_behind_all_kept && !is_beyond);
    } else if (keep && finished > *keep) {
      remove_and_log(path, /*everything=*/true);
      --finished;
    } else {
      is_behind_all_kept &= is_beyond;
    }
  }
}

void remove_named(const Location& path, bool everything) {
  check_is_no_base(path);
  const FileInfo info = everything ? FileInfo() : path.stat().value_or(FileInfo());
  if (info.is_directory && !info.is_link && !has_manifest(path) &&
      std::ranges::any_of(History::survey(path, Naming()).entries(), &Step::readable)) {
    throw InvalidArgumentError(formatted(
        "{} is a run, and no checkpoint. Name a step, or pass everything=True", path.quoted()));
  }
  remove_checkpoint(path, everything);
}

std::optional<int64_t> latest_number(const std::string& prefix) {
  const Location example = Location::resolve(prefix + "-");
  History::clear_stale_caches(example.directory(), Naming(example.name()));
  const History history = History::survey(example.directory(), Naming(example.name()));
  for (const Step& step : std::views::reverse(history.entries())) {
    const bool is_unpadded = step.name == formatted("{}{}", example.name(), step.position.step);
    if (is_unpadded && step.standing == Standing::kCommitted) return step.position.step;
  }
  return std::nullopt;
}

}  // namespace torchcairn
