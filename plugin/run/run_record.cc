#include "run/run_record.h"

#include <array>
#include <mutex>
#include <ranges>
#include <set>

#include "base/limits.h"
#include "base/process_local.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "format/names.h"
#include "format/sealed.h"
#include "storage/privacy.h"
#include "storage/stale_caches.h"

namespace torchcairn {
namespace {

struct ClosedBranches {
  std::mutex mutex;
  std::set<std::string> ids;
};

// The first is never older than the second copy, which has one of the other two names. Release
// 0.2.0 wrote the last alone.
constexpr std::array<std::string_view, 3> kRecordNames = {"run.pb", "run.copy.pb", "nodes.pb"};
constexpr std::string_view kRevisionPrefix = "run-";
constexpr size_t kBranchIdLength = 10;

NodeLine line_in(const Value& fields) {
  NodeLine line{.branch = fields["id"].as_string(), .is_closed = fields["is_persisted"].as_bool()};
  for (const Value& name : fields["ancestors"].as_list())
    line.ancestors.push_back(name.as_string());
  return line;
}

RunRecord released_record(const Value& fields) {
  RunRecord record{.nodes = line_in(fields),
                   .is_stored = true,
                   .released_sequence = fields["sequence"].as_int()};
  for (const Value& commit : fields["left_behind"].as_list()) {
    const std::vector<std::string_view> parts = split(commit.as_string(), '/');
    record.superseded[std::string(parts[0])] = {std::string(parts.back())};
  }
  return record;
}

void replace_file(const Location& run, std::string_view name, std::string_view bytes) {
  FileSystem& fs = run.fs();
  const Location draft = limited_to(run / kRecordDraftName, audience_of(run / name));
  fs.remove(draft.path());
  // Another writer has the same name for its draft.
  const auto conflict = [&] {
    return ConflictError(
        formatted("another writer is changing {}. Stop one of the two", run.quoted()));
  };
  std::unique_ptr<WritableFile> file;
  try {
    file = draft.fs().write(draft.path(), WriteMode::kCreate);
  } catch (const StorageError&) {
    if (draft.stat()) throw conflict();
    throw;
  }
  file->append(std::array{bytes_of(bytes)});
  try {
    file->finish();
    fs.rename(draft.path(), (run / name).path());
  } catch (const NotFoundError&) {
    if (run.stat()) throw conflict();
    throw;
  }
  fs.sync_directory(run.path());
}

void remove_durably(const Location& run, std::string_view name) {
  if (!(run / name).stat()) return;
  run.fs().remove((run / name).path());
  run.fs().sync_directory(run.path());
}

std::string revision_name(uint64_t revision) {
  return formatted("{}{}.pb", kRevisionPrefix, revision);
}

// Zero for any other name.
uint64_t revision_in(std::string_view name) {
  const std::string_view rest = name.substr(std::min(name.size(), kRevisionPrefix.size()));
  const auto revision = static_cast<uint64_t>(parse_int(split(rest, '.')[0]).value_or(0));
  return name == revision_name(revision) ? revision : 0;
}

void put_record(const Location& run, RunRecord record) {
  std::vector<FileInfo> outdated = run.fs().list_starting_with(run.path(), kRevisionPrefix);
  std::erase_if(outdated, [](const FileInfo& entry) { return revision_in(entry.name) == 0; });
  const bool has_revision = !outdated.empty();
  for (const FileInfo& entry : outdated)
    record.revision = std::max(record.revision, revision_in(entry.name));
  record.revision = revision_after(record.revision);
  const std::string bytes = encode_run_record(record);
  if (record.is_stored || has_revision) write_file(run / revision_name(record.revision), bytes);
  if (record.is_stored) write_file(run / kRecordNames[0], bytes);
  for (const std::string_view name : kRecordNames | std::views::drop(record.is_stored ? 1 : 0))
    outdated.push_back({std::string(name)});
  remove_entries(run, outdated);
}

// Reads copies of the record, and keeps why it could not.
class RecordCopies {
 public:
  explicit RecordCopies(const Location& run) : run_(run) {}

  std::optional<RunRecord> read(std::string_view name) {
    std::string bytes;
    try {
      bytes = read_range(*open_when_visible(run_ / name), 0, kMaxSectionBytes);
    } catch (const NotFoundError&) {
      return std::nullopt;  // The file has just been removed.
    } catch (const StorageError& error) {
      if (run_.is_on_object_store()) throw;  // The other copy may be an old one.
      failure_ = error;
      return std::nullopt;
    }
    try {
      return decode_run_record(bytes);
    } catch (const CheckpointError&) {
      damaged_.push_back((run_ / name).quoted());
      return std::nullopt;
    }
  }

  void check_all_read() const {
    if (failure_) throw StorageError(*failure_);
    if (damaged_.empty()) return;
    throw CorruptionError(formatted(
        "the record of the run's rollbacks and nodes is damaged. Delete {} to have every step in "
        "the directory count, and none on the nodes",
        join(damaged_, " and ")));
  }

 private:
  const Location& run_;
  std::vector<std::string> damaged_;
  std::optional<StorageError> failure_;
};

}  // namespace

NodeLine NodeLine::with_new_branch() { return {.branch = random_hex(kBranchIdLength)}; }

std::string NodeLine::branch_of(std::string_view save_id_or_name) {
  return std::string(split(save_id_or_name, '.').back().substr(0, kBranchIdLength));
}

void NodeLine::note_closing(const std::string& branch) {
  auto& closed = process_local<ClosedBranches>();
  const std::scoped_lock lock(closed.mutex);
  closed.ids.insert(branch);
}

bool NodeLine::is_known_to_be_closed() const {
  auto& closed = process_local<ClosedBranches>();
  const std::scoped_lock lock(closed.mutex);
  return is_closed || closed.ids.contains(branch);
}

bool NodeLine::has(const Position& position, std::string_view save_id_or_name) const {
  const std::string own = branch_of(save_id_or_name);
  return own == branch || std::ranges::any_of(ancestors, [&](const std::string& last) {
           return own == branch_of(last) && position <= Position::of_name_on_nodes(last);
         });
}

const RunRecord::Superseded* RunRecord::find(const Step& step) const {
  const auto found = superseded.find(step.name);
  const bool is_listed =
      found != superseded.end() && found->second.save_id == step.summary.identity();
  return is_listed ? &found->second : nullptr;
}

bool RunRecord::cuts_off(const Step& step, const std::string& directory_hash) const {
  return step.record.directory_hash == directory_hash &&
         std::ranges::any_of(cuts, [&](const Cut& cut) {
           return step.position.step > cut.step && step.record.sequence <= cut.sequence;
         });
}

uint64_t RunRecord::highest_sequence(std::span<const Step> steps) const {
  uint64_t highest = 0;
  for (const Step& step : steps) highest = std::max(highest, step.record.sequence);
  for (const Cut& cut : cuts) highest = std::max(highest, cut.sequence);
  return highest;
}

bool is_run_record_name(std::string_view name) {
  return name == kRecordDraftName || std::ranges::count(kRecordNames, name) > 0 ||
         revision_in(name) > 0;
}

std::string encode_run_record(const RunRecord& record) {
  Value::List steps;
  for (const auto& [name, step] : record.superseded)
    steps.push_back(Value::list({name, step.save_id, static_cast<int64_t>(step.kept_until)}));
  Value::List cuts;
  for (const RunRecord::Cut& cut : record.cuts)
    cuts.push_back(Value::list({cut.step, static_cast<int64_t>(cut.sequence), cut.time}));
  Value nodes;
  if (const std::optional<NodeLine>& line = record.nodes) {
    nodes = Value::dict({{"id", line->branch},
                         {"ancestors", Value::list_of(line->ancestors)},
                         {"folder", line->folder},
                         {"path", Value::bytes(line->run_path)},
                         {"is_persisted", line->is_closed}});
  }
  return seal(Value::dict({{"superseded", Value::list(std::move(steps))},
                           {"cuts", Value::list(std::move(cuts))},
                           {"nodes", nodes},
                           {"revision", static_cast<int64_t>(record.revision)},
                           {"is_removed", !record.is_stored}}));
}

RunRecord decode_run_record(std::string_view bytes) {
  const Value fields = unseal(bytes);
  if (fields.find("left_behind") != nullptr) return released_record(fields);
  RunRecord record{.is_stored = true};
  if (const Value* revision = fields.find("revision")) {
    record.revision = revision->as_int();
    record.is_stored = !fields["is_removed"].as_bool();
  }
  for (const Value& step : fields["superseded"].as_list()) {
    const Value::List& parts = step.as_list();
    if (parts.size() < 3) throw CorruptionError("a step's entry is cut short");
    record.superseded[parts[0].as_string()] = {parts[1].as_string(),
                                               static_cast<uint64_t>(parts[2].as_int())};
  }
  for (const Value* cuts = fields.find("cuts");
       const Value& cut : cuts ? cuts->as_list() : Value::List()) {
    const Value::List& parts = cut.as_list();
    if (parts.size() < 3) throw CorruptionError("the entry of a rollback is cut short");
    record.cuts.push_back(
        {parts[0].as_int(), static_cast<uint64_t>(parts[1].as_int()), parts[2].as_double()});
  }
  if (const Value& nodes = fields["nodes"]; !nodes.is_none()) {
    NodeLine& line = record.nodes.emplace(line_in(nodes));
    line.folder = nodes["folder"].as_string();
    line.run_path = nodes["path"].as_string();
  }
  return record;
}

RunRecord read_run_record(const Location& run, std::span<const std::string> names) {
  RecordCopies copies(run);
  std::optional<RunRecord> record;
  for (const std::string_view name : kRecordNames) {
    if (!record && std::ranges::count(names, name) > 0) record = copies.read(name);
  }
  uint64_t highest = 0;
  for (const std::string& name : run.is_on_object_store() ? names : names.first(0))
    highest = std::max(highest, revision_in(name));
  // One without a revision was not written here, and so cannot have come late.
  if (record ? record->revision > 0 && record->revision < highest : highest > 0) {
    if (std::optional<RunRecord> later = copies.read(revision_name(highest))) return *later;
    // The record may just have made way for a later one.
    if (const auto now = run.fs().names(run.path()); !std::ranges::equal(now, names))
      return read_run_record(run, now);
    copies.check_all_read();
  }
  if (!record) copies.check_all_read();
  return record.value_or(RunRecord());
}

void write_run_record(const Location& run, RunRecord record) {
  record.is_stored = true;
  record.revision = 0;
  if (run.is_on_object_store()) return put_record(run, std::move(record));
  const std::string bytes = encode_run_record(record);
  replace_file(run, kRecordNames[0], bytes);
  remove_durably(run, kRecordNames[record.nodes ? 1 : 2]);
  replace_file(run, kRecordNames[record.nodes ? 2 : 1], bytes);
}

void reset_run_record(const Location& run, uint64_t highest_sequence) {
  if (!run.is_on_object_store() || highest_sequence == 0) return remove_run_record(run);
  write_run_record(run, {.cuts = {{INT64_MIN, highest_sequence, seconds_since_1970()}}});
}

void remove_run_record(const Location& run) {
  if (run.is_on_object_store()) return put_record(run, {});
  for (const std::string_view name : std::views::reverse(kRecordNames)) remove_durably(run, name);
}

}  // namespace torchcairn
