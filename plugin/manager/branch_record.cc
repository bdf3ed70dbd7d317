#include "manager/branch_record.h"

#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "format/sealed.h"
#include "storage/privacy.h"

namespace torchcairn {
namespace {

constexpr std::string_view kBranchRecordName = "nodes.pb";
constexpr std::string_view kBranchDraftName = "nodes.pb.pending";
constexpr size_t kBranchIdLength = 10;

}  // namespace

std::string new_branch_id() { return random_hex(kBranchIdLength); }

std::string branch_of(std::string_view save_id) {
  return std::string(save_id.substr(0, kBranchIdLength));
}

std::string encode_branch_record(const BranchRecord& record) {
  Value::List ancestors;
  for (const ResumePoint& point : record.ancestors) ancestors.emplace_back(point.node_name());
  return seal(Value::dict({{"id", record.id},
                           {"ancestors", Value::list(std::move(ancestors))},
                           {"left_behind", Value::list_of(record.left_behind)},
                           {"sequence", record.sequence},
                           {"is_persisted", record.is_persisted}}));
}

std::optional<BranchRecord> decode_branch_record(std::string_view bytes) {
  try {
    const Value fields = unseal(bytes);
    if (fields["sequence"].as_int() < 0) return std::nullopt;
    BranchRecord record{.id = fields["id"].as_string(),
                        .sequence = static_cast<uint64_t>(fields["sequence"].as_int()),
                        .is_persisted = fields["is_persisted"].as_bool()};
    for (const Value& name : fields["ancestors"].as_list()) {
      if (auto point = ResumePoint::of_node_name(name.as_string()))
        record.ancestors.push_back(*point);
    }
    for (const Value& name : fields["left_behind"].as_list())
      record.left_behind.insert(name.as_string());
    return record;
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

std::optional<BranchRecord> read_branch_record(const Location& run) {
  const Location file = run / kBranchRecordName;
  std::unique_ptr<ReadableFile> opened;
  try {
    opened = file.open();
  } catch (const NotFoundError&) {
    return std::nullopt;
  }
  std::optional<BranchRecord> record =
      decode_branch_record(read_range(*opened, 0, kMaxSectionBytes));
  if (!record)
    log_warning(file.quoted() + " is damaged, so the steps on the run's nodes do not count");
  return record;
}

void write_branch_record(const Location& run, const BranchRecord& record) {
  FileSystem& fs = run.fs();
  if (fs.traits().is_object_store) {
    write_file(run / kBranchRecordName, encode_branch_record(record));
    return;
  }
  const Location draft = limited_to(run / kBranchDraftName, audience_of(run / kBranchRecordName));
  fs.remove(draft.path());
  write_file(draft, encode_branch_record(record));
  fs.rename(draft.path(), (run / kBranchRecordName).path());
  fs.sync_directory(run.path());
}

void remove_branch_record(const Location& run) {
  if (!(run / kBranchRecordName).stat()) return;
  run.fs().remove((run / kBranchRecordName).path());
  run.fs().sync_directory(run.path());
}

}  // namespace torchcairn
