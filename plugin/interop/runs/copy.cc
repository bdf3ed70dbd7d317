#include "interop/runs/copy.h"

#include <algorithm>
#include <ranges>

#include "base/limits.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/deltas.h"
#include "format/names.h"
#include "format/receipts.h"
#include "format/save_files.h"
#include "interop/address.h"
#include "interop/runs/mirror.h"
#include "interop/runs/other_files.h"
#include "interop/runs/rewrite.h"
#include "interop/runs/twins.h"
#include "run/bases.h"
#include "run/step_index.h"
#include "save/earlier_files.h"
#include "storage/privacy.h"

namespace torchcairn {
namespace {

[[noreturn]] void refuse_to_overwrite(const Location& target) {
  throw AlreadyExistsError(
      target.quoted() +
      " exists, and is no earlier copy from this source. Copy into a new directory");
}

// From one place to another, which is no more readable.
struct Passage {
  Location from;
  Location to;
  size_t depth = 0;
  bool is_step = false;
  bool must_be_whole = true;  // Or else a copy that has been trimmed stays so.

  Passage into(std::string_view name) const {
    if (depth > kMaxValueDepth)
      throw InvalidArgumentError(from.quoted() + " nests too deeply, or links to itself");
    return {from / name, limited_to(to / name, audience_of(from / name)), depth + 1};
  }
};

// Finds out whether the steps that a delta rests on are at its destination.
class BaseCheck {
 public:
  explicit BaseCheck(bool checks_files) : checks_files_(checks_files) {}

  bool has_bases(const Summary& step, const Location& place, size_t depth = 0) {
    if (!step.needs_base()) return true;
    try {
      auto [base, manifest] = open_base(place, step.delta.value());
      if (sound_.contains(base.path())) return true;
      if (depth == kMaxChainLength || !has_bases(manifest.summary(), base, depth + 1)) return false;
      if (checks_files_) EarlierFiles(base, manifest.read_all()).check_all();
      trust(base);
      return true;
    } catch (const CorruptionError&) {
      return false;
    }
  }
  void trust(const Location& step) { sound_.insert(step.path()); }

 private:
  bool checks_files_;
  std::set<std::string> sound_;
};

// The latest first, but each after those that it rests on.
std::vector<const Step*> in_order_of_copying(const History& history) {
  const Bases bases(history.entries());
  std::vector<const Step*> order;
  std::set<const Step*> listed;
  for (const Step& step : std::views::reverse(history.entries())) {
    if (bases.is_orphan(step)) continue;
    const std::vector<const Step*> chain = bases.chain_of(step);
    std::ranges::copy_if(std::views::reverse(chain), std::back_inserter(order),
                         [&](const Step* it) { return listed.insert(it).second; });
  }
  return order;
}

class Copier {
 public:
  explicit Copier(const CopyOptions& options) : options_(options) {}

  void plan(const Passage& passage) {
    has_manifest(passage.from) ? plan_checkpoint(passage) : plan_directory(passage);
  }

  void plan_named_steps(const Passage& passage) {
    std::set<std::string> names;
    for (const std::string& step : options_.steps) {
      const Located found = locate({passage.from.path(), step});
      if (!found.position) return plan(passage);
      names.insert(found.location.name());
    }
    plan_steps(passage, [&](const Step& step) { return names.contains(step.name); });
  }

  CopyReport run() && {
    if (!is_begun_ && !differing_.empty()) refuse_to_overwrite(differing_[0]);
    if (options_.io.expect) options_.io.expect(report_.bytes);
    for (const std::function<void()>& prepare : preparations_) prepare();
    BaseCheck bases(/*checks_files=*/true);
    for (const auto& [passage, replaces] : checkpoints_) {
      unless_gone_or_damaged(passage.from, [&] {
        NativeSource source(passage.from);
        source.hold();
        const bool has_bases = bases.has_bases(source.summary(), passage.to);
        const Summary copy =
            rewrite(source, {passage.to, replaces, {}, &shared_, options_.io, has_bases});
        bases.trust(passage.to);
        report_.bytes += copy.stored_bytes() - source.summary().stored_bytes();
        report_.copied.push_back(passage.to.path());
      });
    }
    parallel_for(files_.size(), Workload::plan(options_.io, {}).threads, [&](size_t i, size_t) {
      replace_with_copy(files_[i].first.from, files_[i].first.to);
      if (options_.io.progress) options_.io.progress(files_[i].second);
    });
    for (const auto& [passage, size] : files_) report_.other_files.push_back(passage.to.path());
    for (const auto& [directory, time] : times_) set_modified(directory, time);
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
        if (std::ranges::count(damage_, error.message()) == 0)
          damage_.emplace_back(error.message());
      } else if (!may_be_pruned || !prunable_.contains(checkpoint.path()) ||
                 has_manifest(checkpoint)) {
        throw;
      }
    }
  }

  void plan_directory(const Passage& passage) {
    std::set<std::string> taken = plan_steps(passage, [](const Step&) { return true; });
    for (const std::string& name : passage.from.fs().names(passage.from.path())) {
      if (name == kIndexName || is_run_record_name(name)) taken.insert(name);
    }
    plan_others(passage, taken);
  }

  // Returns the names that it has dealt with.
  std::set<std::string> plan_steps(const Passage& passage,
                                   const std::function<bool(const Step&)>& is_wanted) {
    History history = History::scan(passage.from);
    std::set<std::string> names;
    for (const Step& step : history.entries()) {
      if (is_wanted(step)) names.insert(step.name);
    }
    if (!names.empty()) {
      const Mirror mirror(passage.from, history, names, passage.to);
      is_begun_ |= mirror.has_begun();
      preparations_.emplace_back([mirror] { mirror.follow_rollbacks(); });
    }
    for (const Step* next : in_order_of_copying(history)) {
      const Step& step = *next;
      if (!names.contains(step.name)) continue;
      Passage own = passage.into(step.name);
      own.is_step = true;
      own.must_be_whole =
          !options_.steps.empty() || &step == history.latest() || &step == history.to_read();
      if (options_.steps.empty()) prunable_.insert(own.from.path());
      plan_entry(own, own.from.stat().value_or(FileInfo()));
    }
    for (const Step& step : history.unfinished()) names.insert(step.name);
    if (const auto& line = history.record().nodes; line && !line->is_known_to_be_closed())
      log_warning(
          formatted("any newer steps of {} on the nodes stay there", passage.from.quoted()));
    return names;
  }

  void plan_checkpoint(const Passage& passage) {
    unless_gone_or_damaged(passage.from, [&] {
      ManifestReader manifest(passage.from);
      const FileTable& table = manifest.table();
      if (const std::optional<std::string> replaces = to_replace(manifest, passage)) {
        checkpoints_.emplace_back(passage, *replaces);
        report_.bytes += manifest.summary().stored_bytes();
      }
      times_.emplace_back(passage.to, manifest.summary().time);
      std::set<std::string> own = {std::string(kManifestName)};
      for (const DataFile& file : table.files) own.insert(file.exposed_as);
      for (const AssetFile& asset : table.assets) {
        if (table.exposes_assets) own.insert(asset.name);
      }
      plan_others(passage, own);
    });
  }

  // The id of what is in the way, which is empty if nothing is. Nothing if it has the checkpoint.
  std::optional<std::string> to_replace(ManifestReader& manifest, const Passage& passage) {
    const Summary& own = manifest.summary();
    const Location& target = passage.to;
    std::optional<ManifestReader> found;
    try {
      found = manifest_if_any(target);
    } catch (const CorruptionError& error) {
      throw AlreadyExistsError(formatted("{}. Remove it, and copy again", error.message()));
    }
    if (!found) return "";
    const Summary& other = found->summary();
    if (other.identity() != own.identity()) {
      const bool is_outdated = (is_copy_from(other, passage.from) && other.time < own.time) ||
                               (passage.is_step && supersedes(own, other));
      if (!is_outdated) refuse_to_overwrite(target);
      is_begun_ = true;
      return other.save_id;
    }
    is_begun_ = true;
    const Twins twins{{passage.from, own, manifest.table()}, {target, other, found->table()}};
    const Selection kept({}, own.trimmed);
    const auto is_lacking = [&](const std::string& key) { return kept.of(key) != Selected::kNo; };
    if (passage.must_be_whole && std::ranges::any_of(other.trimmed, is_lacking)) {
      const Selection there({}, other.trimmed);
      // Each has what the other lacks.
      if (!std::ranges::all_of(
              own.trimmed, [&](const std::string& key) { return there.of(key) == Selected::kNo; }))
        throw AlreadyExistsError(formatted(
            "{} and {} have been trimmed of different keys, so neither may replace the other",
            passage.from.quoted(), target.quoted()));
      twins.check_target_is_replaceable();
      return other.save_id;
    }
    // Reading all that a backup has would make each pass as slow as the first.
    const bool is_repair = !options_.steps.empty() || passage.depth == 0 ||
                           (is_copy_from(own, target) && !is_copy_from(other, passage.from));
    if (!has_all_files(twins.target) || !bases_.has_bases(other, target) ||
        (is_repair && !is_sound(target))) {
      twins.check_target_is_replaceable();
      return other.save_id;
    }
    preparations_.emplace_back([this, twins] {
      unless_gone_or_damaged(twins.source.place, [&] { twins.carry_additions(); });
    });
    shared_.add(target, found->table().files);
    report_.present.push_back(target.path());
    return std::nullopt;
  }

  static bool has_all_files(const Twins::Twin& copy) {
    std::map<std::string, uint64_t> sizes;
    for (const FileInfo& entry : copy.place.list()) sizes[entry.name] = entry.size;
    const auto has_data = [&](const DataFile& it) { return sizes[it.name] == it.size; };
    const auto has_asset = [&](const AssetFile& it) {
      const auto file = (copy.place / assets_name(copy.summary.save_id) / it.name).stat();
      return file && file->size == it.size;
    };
    return std::ranges::all_of(copy.table.files, has_data) &&
           std::ranges::all_of(copy.table.assets, has_asset);
  }

  bool is_sound(const Location& checkpoint) const {
    IoOptions unmetered = options_.io;
    unmetered.expect = unmetered.progress = nullptr;
    try {
      NativeSource(checkpoint).verify(unmetered);
      return true;
    } catch (const CorruptionError&) {
      return false;
    }
  }

  // `taken` has paths from the directory down.
  void plan_others(const Passage& passage, const std::set<std::string>& taken) {
    for (const FileInfo& entry : passage.from.list()) {
      if (taken.contains(entry.name) || save_id_of(entry.name) || is_clutter(entry.name)) continue;
      std::set<std::string> inside;
      for (const std::string& name : taken) {
        if (name.starts_with(entry.name + "/")) inside.insert(name.substr(entry.name.size() + 1));
      }
      inside.empty() ? plan_entry(passage.into(entry.name), entry)
                     : plan_others(passage.into(entry.name), inside);
    }
  }

  // A file that has been written at the destination since is that one's own.
  void plan_entry(const Passage& passage, const FileInfo& entry) {
    if (entry.is_directory) return plan(passage);
    if (entry.name.empty()) return;  // The step has been pruned.
    const FileCopyState state = state_of_copy(passage.from, entry, passage.to);
    if (state == FileCopyState::kOlder || state == FileCopyState::kNewer)
      differing_.push_back(passage.to);
    if (state == FileCopyState::kSame || state == FileCopyState::kNewer) return;
    files_.emplace_back(passage, entry.size);
    report_.bytes += entry.size;
  }

  const CopyOptions& options_;
  std::vector<std::function<void()>> preparations_;
  std::vector<std::pair<Passage, std::string>>
      checkpoints_;                                  // Each with the save that it replaces.
  std::vector<std::pair<Passage, uint64_t>> files_;  // With their sizes.
  std::vector<Location> differing_;                  // Files that differ in the destination.
  bool is_begun_ = false;                            // The destination is an earlier copy.
  std::vector<std::pair<Location, double>> times_;   // Of the checkpoints' directories.
  std::set<std::string> prunable_;
  std::vector<std::string> damage_;
  BaseCheck bases_{/*checks_files=*/false};
  SharedFiles shared_;
  CopyReport report_;
};

}  // namespace

CopyReport copy_checkpoints(const std::string& source, const std::string& destination,
                            const CopyOptions& options) {
  const Location from = Location::resolve(source);
  Location to = limited_to(Location::resolve(destination), audience_of(from));
  // A step is as private as its run.
  if (has_permissions(from) && read_step(from.directory(), from.name(), {}).summary.record)
    to = limited_to(to, audience_of(from.directory()));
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
