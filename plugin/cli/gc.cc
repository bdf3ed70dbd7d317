#include <algorithm>
#include <map>
#include <set>

#include "base/parallel.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/terminal.h"
#include "format/removal.h"
#include "storage/space.h"

namespace torchcairn::cli {
namespace {

using Sizes = std::map<std::string, uint64_t>;  // By path.

uint64_t total_of(const Sizes& files) {
  uint64_t total = 0;
  for (const auto& [path, size] : files) total += size;
  return total;
}

Json files_json(const Sizes& files) {
  Json::array_t list;
  for (const auto& [path, size] : files) list.push_back({{"path", path}, {"bytes", size}});
  return list;
}

std::string amount_text(const Sizes& files) {
  return formatted("{} ({})", count_text(files.size(), "file"), size_text(total_of(files)));
}

class Collector {
 public:
  explicit Collector(const GcOptions& options) : options_(options) {}

  void sweep(const Location& top) {
    sweep_checkpoint(top);
    const History history = survey_loosely(top);
    std::set<std::string> steps;
    for (const auto* some : {&history.entries(), &history.unfinished()})
      std::ranges::transform(*some, std::inserter(steps, steps.end()), &Step::name);
    for (const FileInfo& entry : top.list()) {
      if (!entry.is_directory || entry.is_link || !steps.contains(entry.name)) continue;
      // A directory that was empty already may be somebody else's, or that of a save just starting.
      if (sweep_checkpoint(top / entry.name) && !options_.dry_run) {
        top.fs().remove_directory((top / entry.name).path());
      }
    }
  }

  Json to_json() const {
    return {{"dry_run", options_.dry_run},
            {"removed", files_json(removed_)},
            {"removed_bytes", total_of(removed_)},
            {"spared", files_json(spared_)},
            {"skipped", skipped_}};
  }

  std::string to_string() const {
    Table table("rl");
    for (const auto& [path, size] : removed_) table.add({size_text(size), path});
    std::string text = table.to_string();
    text += removed_.empty() ? "Nothing to remove\n"
                             : formatted("{} {}\n", options_.dry_run ? "Would remove" : "Removed",
                                         amount_text(removed_));
    if (spared_.empty()) return text;
    return text +
           formatted("Spared {} of saves or copies that may be under way. See --older-than\n",
                     amount_text(spared_));
  }

  ExitCode exit_code() const { return exit_code_; }

 private:
  // Says whether any stray files were old enough to remove.
  bool sweep_checkpoint(const Location& directory) {
    throw_if_cancelled();
    try {
      Sizes strays;
      for (const FileInfo& entry : remove_strays(directory, {.dry_run = true})) {
        strays[(directory / entry.name).path()] = space_taken(directory, {&entry.name, 1});
      }
      if (strays.empty()) return false;
      const auto old = remove_strays(directory, {.min_age = options_.min_age,
                                                 .dry_run = options_.dry_run,
                                                 .spares_copies = options_.min_age > 0});
      for (const FileInfo& entry : old) {
        const std::string path = (directory / entry.name).path();
        removed_[path] = strays[path];
        strays.erase(path);
      }
      spared_.merge(strays);
      return !old.empty();
    } catch (const CancelledError&) {
      throw;
    } catch (const CheckpointError& error) {
      complain(formatted("skipping {}: {}", directory.quoted(), error.message()));
      skipped_.push_back({{"path", directory.path()}, {"error", error_json(error)}});
      exit_code_ = exit_code_of(error.kind());
      return false;
    }
  }

  const GcOptions& options_;
  Sizes removed_;
  Sizes spared_;
  Json::array_t skipped_;
  ExitCode exit_code_ = ExitCode::kSuccess;
};

}  // namespace

ExitCode gc(const GcOptions& options, const Common& common) {
  if (!(options.min_age >= 0)) throw InvalidArgumentError("--older-than must be 0s or more");
  std::vector<Location> directories;
  for (const std::string& path : options.paths) directories.push_back(existing_directory(path));
  Collector collector(options);
  for (const Location& directory : directories) collector.sweep(directory);
  if (common.json) {
    print_json(collector.to_json());
  } else {
    print(collector.to_string());
  }
  return collector.exit_code();
}

}  // namespace torchcairn::cli
