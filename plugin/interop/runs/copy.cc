#include "interop/runs/copy.h"

#include <algorithm>
#include <ranges>

#include "base/limits.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/commit.h"
#include "format/exposure.h"
#include "format/names.h"
#include "format/receipts.h"
#include "interop/address.h"
#include "interop/convert/staging.h"
#include "interop/runs/mirror.h"
#include "interop/runs/rewrite.h"
#include "run/step_index.h"
#include "storage/hidden_names.h"
#include "storage/privacy.h"

namespace torchcairn {
namespace {

// From one place to another, which is no more readable.
struct Route {
  Location from;
  Location to;
  size_t depth = 0;

  Route into(std::string_view name) const {
    if (depth > kMaxValueDepth)
      throw InvalidArgumentError(from.quoted() + " nests too deeply, or links to itself");
    return {from / name, limited_to(to / name, audience_of(from / name)), depth + 1};
  }
};

class Copier {
 public:
  explicit Copier(const CopyOptions& options) : options_(options) {}

  void plan(const Route& route) {
    has_manifest(route.from) ? plan_checkpoint(route) : plan_directory(route);
  }

  void plan_named_steps(const Route& route) {
    std::set<std::string> names;
    for (const std::string& step : options_.steps) {
      const Located found = locate({route.from.path(), step});
      if (!found.position) return plan(route);
      names.insert(found.location.name());
    }
    plan_steps(route, [&](const Step& step) { return names.contains(step.name); });
  }

  CopyReport run() && {
    if (options_.io.expect) options_.io.expect(report_.bytes);
    for (const std::function<void()>& prepare : preparations_) prepare();
    for (const auto& [route, replaces] : checkpoints_) {
      unless_gone_or_damaged(route.from, [&] {
        NativeSource source(route.from);
        source.hold();
        rewrite(source, {route.to, replaces, {}, &shared_, options_.io});
        report_.copied.push_back(route.to.path());
      });
    }
    parallel_for(files_.size(), Workload::plan(options_.io, {}).threads,
                 [&](size_t i, size_t) { copy_other(files_[i]); });
    for (const Route& route : files_) report_.other_files.push_back(route.to.path());
    if (!damage_.empty())
      throw CorruptionError("all was copied but what is damaged: " + join_first(damage_, 5));
    return std::move(report_);
  }

 private:
  void unless_gone_or_damaged(const Location& checkpoint, const std::function<void()>& work) {
    try {
      work();
    } catch (const CheckpointError& error) {
      const ErrorKind kind = error.kind();
      const bool may_be_pruned = kind == ErrorKind::kReplaced || kind == ErrorKind::kNotFound;
      if (kind == ErrorKind::kCorruption || kind == ErrorKind::kFormat) {
        damage_.emplace_back(error.message());
      } else if (!may_be_pruned || !prunable_.contains(checkpoint.path()) ||
                 has_manifest(checkpoint)) {
        throw;
      }
    }
  }

  void plan_directory(const Route& route) {
    std::set<std::string> taken = plan_steps(route, [](const Step&) { return true; });
    for (const std::string& name : route.from.fs().names(route.from.path())) {
      if (name == kIndexName || is_run_record_name(name)) taken.insert(name);
    }
    plan_others(route, taken);
  }

  // Returns the names that it has dealt with.
  std::set<std::string> plan_steps(const Route& route,
                                   const std::function<bool(const Step&)>& is_wanted) {
    const auto history = std::make_shared<History>(History::scan(route.from));
    std::set<std::string> names;
    std::vector<const Step*> steps;
    for (const Step& step : std::views::reverse(history->entries())) {
      if (is_wanted(step)) steps.push_back(&step);
    }
    for (const Step& step : history->unfinished()) names.insert(step.name);
    for (const Step* step : steps) {
      names.insert(step->name);
      if (options_.steps.empty()) prunable_.insert((route.from / step->name).path());
      plan_entry(route.into(step->name), (route.from / step->name).stat().value_or(FileInfo()));
    }
    if (const auto& line = history->record().nodes; line && !line->is_closed)
      log_warning(formatted("any newer steps of {} on the nodes stay there", route.from.quoted()));
    if (!steps.empty() && history->naming().is_own())
      preparations_.emplace_back([=] { follow_lineage(*history, steps, route.to); });
    return names;
  }

  void plan_checkpoint(const Route& route) {
    unless_gone_or_damaged(route.from, [&] {
      ManifestReader manifest(route.from);
      const FileTable& table = manifest.table();
      if (const std::optional<std::string> replaces = to_replace(manifest.summary(), route.to)) {
        checkpoints_.emplace_back(route, *replaces);
        for (const DataFile& file : table.files) report_.bytes += file.size;
      }
      std::set<std::string> own = {std::string(kManifestName)};
      for (const DataFile& file : table.files) own.insert(file.exposed_as);
      for (const AssetFile& asset : table.assets) {
        if (table.exposes_assets) own.insert(asset.name);
      }
      plan_others(route, own);
    });
  }

  // The id of what is in the way, which is empty if nothing is. Nothing if it has the checkpoint.
  std::optional<std::string> to_replace(const Summary& own, const Location& target) {
    std::optional<ManifestReader> found;
    try {
      found = manifest_if_any(target);
    } catch (const CorruptionError& error) {
      throw AlreadyExistsError(formatted("{}. Remove it, and copy again", error.message()));
    }
    if (!found) return "";
    const Summary& other = found->summary();
    if (other.identity() != own.identity()) {
      const bool is_outdated =
          supersedes(own, other) && own.record->directory_hash == other.record->directory_hash;
      if (!is_outdated) refuse_to_replace(target);
      return other.save_id;
    }
    const Selection kept({}, own.trimmed);
    const auto is_lacking = [&](const std::string& key) { return kept.of(key) != Selected::kNo; };
    if (std::ranges::any_of(other.trimmed, is_lacking)) {
      const Selection there({}, other.trimmed);
      // Each has what the other lacks.
      if (!std::ranges::all_of(
              own.trimmed, [&](const std::string& key) { return there.of(key) == Selected::kNo; }))
        refuse_to_replace(target);
      return other.save_id;
    }
    if (!has_all_files(target, found->table())) return other.save_id;
    preparations_.emplace_back([target, own, other] { bring_up_to_date(target, own, other); });
    shared_.add(target, found->table().files);
    report_.present.push_back(target.path());
    return std::nullopt;
  }

  static bool has_all_files(const Location& directory, const FileTable& table) {
    std::map<std::string, uint64_t> sizes;
    for (const FileInfo& entry : directory.list()) sizes[entry.name] = entry.size;
    return std::ranges::all_of(table.files,
                               [&](const DataFile& it) { return sizes[it.name] == it.size; });
  }

  // A step can get metrics after its save, and a copy may have stopped just after its commit.
  static void bring_up_to_date(const Location& target, const Summary& own, const Summary& other) {
    if (other.exposes_files) expose(target);
    if (!own.record || !other.record) return;
    StepRecord record = *own.record;
    record.metrics.insert(other.record->metrics.begin(), other.record->metrics.end());
    if (Value::dict({record.metrics.begin(), record.metrics.end()}) !=
        Value::dict({other.record->metrics.begin(), other.record->metrics.end()}))
      amend_record(target, other.save_id, record);
  }

  // `taken` has paths from the directory down.
  void plan_others(const Route& route, const std::set<std::string>& taken) {
    for (const FileInfo& entry : route.from.list()) {
      if (taken.contains(entry.name) || save_id_of(entry.name) || is_clutter(entry.name)) continue;
      std::set<std::string> inside;
      for (const std::string& name : taken) {
        if (name.starts_with(entry.name + "/")) inside.insert(name.substr(entry.name.size() + 1));
      }
      inside.empty() ? plan_entry(route.into(entry.name), entry)
                     : plan_others(route.into(entry.name), inside);
    }
  }

  // A file that has been written at the destination since is that one's own.
  void plan_entry(const Route& route, const FileInfo& entry) {
    if (entry.is_directory) return plan(route);
    const std::optional<FileInfo> copy = route.to.stat();
    if (entry.name.empty() || (copy && copy->modified >= entry.modified)) return;
    files_.push_back(route);
    report_.bytes += entry.size;
  }

  void copy_other(const Route& route) const {
    const Location directory = route.to.directory();
    make_directories(directory);
    const Location draft = directory.is_on_object_store()
                               ? route.to
                               : directory / formatted("{}{}", kProbePrefix, random_hex(8));
    try {
      copy_file(route.from, draft);
    } catch (const CheckpointError& error) {
      if (draft.path() != route.to.path()) directory.fs().remove(draft.path());
      if (error.kind() == ErrorKind::kNotFound) return;  // A broken link, or a pruned file.
      throw;
    }
    if (draft.path() != route.to.path()) directory.fs().rename(draft.path(), route.to.path());
    directory.fs().sync_directory(directory.path());
    if (options_.io.progress) options_.io.progress(route.to.stat().value_or(FileInfo()).size);
  }

  const CopyOptions& options_;
  std::vector<std::function<void()>> preparations_;
  std::vector<std::pair<Route, std::string>> checkpoints_;  // Each with the save that it replaces.
  std::vector<Route> files_;
  std::set<std::string> prunable_;
  std::vector<std::string> damage_;
  SharedFiles shared_;
  CopyReport report_;
};

}  // namespace

CopyReport copy_checkpoints(const std::string& source, const std::string& destination,
                            const CopyOptions& options) {
  const Location from = Location::resolve(source);
  const Location to = limited_to(Location::resolve(destination), audience_of(from));
  const std::optional<FileInfo> info = from.stat();
  if (!info) throw NotFoundError(from.quoted() + " does not exist");
  if (!info->is_directory)
    throw InvalidArgumentError(from.quoted() +
                               " is a file, but copy takes a run or a checkpoint. Use convert");
  if ((to.path() + "/").starts_with(from.path() + "/"))
    throw InvalidArgumentError(formatted("cannot copy {} into itself", from.quoted()));
  Copier copier(options);
  options.steps.empty() ? copier.plan({from, to}) : copier.plan_named_steps({from, to});
  return std::move(copier).run();
}

}  // namespace torchcairn
