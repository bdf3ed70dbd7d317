#include <algorithm>

#include "base/parallel.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "format/removal.h"
#include "restore/load.h"

namespace torchcairn::cli {
namespace {

struct Target {
  std::string path;
  bool is_step = false;
  std::optional<CheckpointError> failure{};  // If listing the run has found one.
};

struct Verdict {
  std::string_view status;
  std::optional<Format> format{};
  std::optional<CheckpointError> error{};
  ExitCode code = ExitCode::kSuccess;
};

void add_targets_in(const Location& location, std::vector<Target>& targets) {
  const size_t before = targets.size();
  for (const std::string& step : checkpoints_of_run(location)) targets.push_back({step, true});
  const History history = survey_loosely(location);
  for (const Step& step : history.unfinished()) {
    if (!may_be_arriving(location / step.name)) continue;
    targets.push_back(
        {.path = (location / step.name).path(),
         .failure = CorruptionError(
             "it has data but no manifest. If it is still being written, let that finish")});
  }
  if (history.failure() && history.failure()->kind() == ErrorKind::kCorruption)
    targets.push_back({.path = location.path(), .failure = history.failure()});
  const bool is_checkpoint_too =
      history.naming().is_guess() && !history.failure() && !locate({location.path()}).position;
  if (targets.size() == before || is_checkpoint_too) targets.push_back({location.path()});
}

std::vector<Target> targets_of(const std::vector<std::string>& paths, const Common& common) {
  std::vector<Target> targets;
  if (!common.steps.empty()) {
    for (const Address& address : addresses_of(paths, common.steps))
      targets.push_back({locate(address).location.path()});
    return targets;
  }
  for (const std::string& path : paths) {
    const Location location = Location::resolve(path);
    try {
      add_targets_in(location, targets);
    } catch (const StorageError& error) {
      targets.push_back({.path = location.path(), .failure = error});
    }
  }
  return targets;
}

Verdict judge(const Target& target, const std::string& label, const IoOptions& options) {
  throw_if_cancelled();
  std::optional<Format> format;
  try {
    if (target.failure) throw *target.failure;
    format = format_of(target.path);
    ProgressBar bar(label);
    verify_checkpoint(opener_for(target.path), bar.follow(options));
    return {has_checksums(target.path) ? "ok" : "readable", format};
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError& error) {
    const ExitCode code = exit_code_of(error.kind());
    // A live run prunes its steps as it goes.
    if (target.is_step && code == ExitCode::kNotFound) return {"gone"};
    return {code == ExitCode::kDamaged ? "damaged" : "failed", format, error, code};
  }
}

std::string line_of(const Target& target, const Verdict& verdict) {
  const std::string line = formatted("{:<10}{}", verdict.status, printable(target.path));
  if (verdict.error) return formatted("{}: {}\n", line, printable(verdict.error->message()));
  if (verdict.status != "readable") return line + "\n";
  return formatted("{}: {} has no checksums\n", line,
                   verdict.format == Format::kTorch ? "the old torch.save format" : "safetensors");
}

Json verdict_json(const Target& target, const Verdict& verdict) {
  return {{"path", target.path},
          {"status", verdict.status},
          {"format", verdict.format ? Json(format_name(*verdict.format)) : Json()},
          {"error", verdict.error ? error_json(*verdict.error) : Json()}};
}

}  // namespace

ExitCode verify(const std::vector<std::string>& paths, const Common& common) {
  const std::vector<Target> targets = targets_of(paths, common);
  ExitCode code = ExitCode::kSuccess;
  Json::array_t results;
  size_t failures = 0;
  for (const Target& target : targets) {
    const std::string place = formatted(" {}/{}", results.size() + 1, targets.size());
    const Verdict verdict =
        judge(target, "verifying" + (targets.size() > 1 ? place : ""), common.io);
    // Damage outranks any other failure.
    if (code == ExitCode::kSuccess || verdict.code == ExitCode::kDamaged) code = verdict.code;
    failures += verdict.error ? 1 : 0;
    results.push_back(verdict_json(target, verdict));
    if (!common.json) print(line_of(target, verdict));
  }
  if (common.json) {
    print_json({{"ok", failures == 0}, {"checkpoints", std::move(results)}});
  } else if (failures > 0 && targets.size() > 1) {
    print(formatted("{} of {} did not pass\n", failures, count_text(targets.size(), "checkpoint")));
  }
  return code;
}

}  // namespace torchcairn::cli
