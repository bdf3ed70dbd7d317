#include "run/run_record.h"

#include <array>
#include <ranges>

#include "base/limits.h"
#include "base/text.h"
#include "format/sealed.h"
#include "storage/privacy.h"
#include "storage/stale_caches.h"

namespace torchcairn {
namespace {

// The first is never older than the second copy, which has one of the other two names. Release
// 0.2.0 wrote the last alone.
constexpr std::array<std::string_view, 3> kRecordNames = {"run.pb", "run.copy.pb", "nodes.pb"};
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
  if (fs.traits().is_object_store) return write_file(run / name, bytes);
  const Location draft = limited_to(run / kRecordDraftName, audience_of(run / name));
  fs.remove(draft.path());
  write_file(draft, bytes);
  fs.rename(draft.path(), (run / name).path());
  fs.sync_directory(run.path());
}

void remove_durably(const Location& run, std::string_view name) {
  if (!(run / name).stat()) return;
  run.fs().remove((run / name).path());
  run.fs().sync_directory(run.path());
}

}  // namespace

NodeLine NodeLine::with_new_branch() { return {.branch = random_hex(kBranchIdLength)}; }

std::string NodeLine::branch_of(std::string_view save_id_or_name) {
  return std::string(split(save_id_or_name, '.').back().substr(0, kBranchIdLength));
}

bool NodeLine::has(const Position& position, std::string_view save_id_or_name) const {
  const std::string own = branch_of(save_id_or_name);
  return own == branch || std::ranges::any_of(ancestors, [&](const std::string& last) {
           return own == branch_of(last) && position <= Position::of_name_on_nodes(last);
         });
}

const RunRecord::Superseded* RunRecord::find(const Step& step) const {
  const auto found = superseded.find(step.name);
  const bool is_listed = found != superseded.end() && found->second.save_id == step.summary.save_id;
  return is_listed ? &found->second : nullptr;
}

std::string encode_run_record(const RunRecord& record) {
  Value::List steps;
  for (const auto& [name, step] : record.superseded)
    steps.push_back(Value::list({name, step.save_id, static_cast<int64_t>(step.kept_until)}));
  Value nodes;
  if (const std::optional<NodeLine>& line = record.nodes) {
    nodes = Value::dict({{"id", line->branch},
                         {"ancestors", Value::list_of(line->ancestors)},
                         {"folder", line->folder},
                         {"path", Value::bytes(line->run_path)},
                         {"is_persisted", line->is_closed}});
  }
  return seal(Value::dict({{"superseded", Value::list(std::move(steps))}, {"nodes", nodes}}));
}

RunRecord decode_run_record(std::string_view bytes) {
  const Value fields = unseal(bytes);
  if (fields.find("left_behind") != nullptr) return released_record(fields);
  RunRecord record{.is_stored = true};
  for (const Value& step : fields["superseded"].as_list()) {
    const Value::List& parts = step.as_list();
    if (parts.size() < 3) throw CorruptionError("a step's entry is cut short");
    record.superseded[parts[0].as_string()] = {parts[1].as_string(),
                                               static_cast<uint64_t>(parts[2].as_int())};
  }
  if (const Value& nodes = fields["nodes"]; !nodes.is_none()) {
    NodeLine& line = record.nodes.emplace(line_in(nodes));
    line.folder = nodes["folder"].as_string();
    line.run_path = nodes["path"].as_string();
  }
  return record;
}

RunRecord read_run_record(const Location& run, std::span<const std::string> names) {
  std::vector<std::string> damaged;
  std::optional<StorageError> failure;
  for (const std::string_view name : kRecordNames) {
    if (std::ranges::count(names, name) == 0) continue;
    std::string bytes;
    try {
      bytes = read_range(*open_when_visible(run / name), 0, kMaxSectionBytes);
    } catch (const NotFoundError&) {
      continue;  // It has just been removed.
    } catch (const StorageError& error) {
      failure = error;
      continue;
    }
    try {
      return decode_run_record(bytes);
    } catch (const CheckpointError&) {
      damaged.push_back((run / name).quoted());
    }
  }
  if (failure) throw StorageError(*failure);
  if (damaged.empty()) return {};
  throw CorruptionError(formatted(
      "the record of the run's rollbacks and nodes is damaged. Delete {} to have every step in the "
      "directory count, and none on the nodes",
      join(damaged, " and ")));
}

void write_run_record(const Location& run, const RunRecord& record) {
  const std::string bytes = encode_run_record(record);
  replace_file(run, kRecordNames[0], bytes);
  remove_durably(run, kRecordNames[record.nodes ? 1 : 2]);
  replace_file(run, kRecordNames[record.nodes ? 2 : 1], bytes);
}

void remove_run_record(const Location& run) {
  for (const std::string_view name : std::views::reverse(kRecordNames)) remove_durably(run, name);
}

}  // namespace torchcairn
