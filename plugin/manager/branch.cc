#include "manager/branch.h"

#include "base/text.h"
#include "format/hash.h"

namespace torchcairn {

bool Branch::is_on_line(const ResumePoint& point) const {
  if (!found_) return false;
  const std::string branch = branch_of(point.node_save);
  return branch == found_->id ||
         std::ranges::any_of(found_->ancestors, [&](const ResumePoint& last) {
           return branch == branch_of(last.node_save) && point.position <= last.position;
         });
}

// By a manager without nodes that has not removed the record, such as one of an older release.
bool Branch::is_overtaken(const History& main) const {
  const std::string directory_hash = hash_of(run_.path());
  return found_ && std::ranges::any_of(main.entries(), [&](const HistoryEntry& entry) {
           return entry.record.sequence > found_->sequence &&
                  entry.record.directory_hash == directory_hash &&
                  !is_on_line({entry.position, entry.summary.save_id});
         });
}

std::vector<ResumePoint> Branch::resume_order(const History& main,
                                              const std::set<std::string>& on_nodes) {
  found_ = read_branch_record(run_);
  found_id_ = found_ ? found_->id : "";
  if (is_overtaken(main)) found_.reset();
  furthest_stray_.reset();
  std::vector<ResumePoint> order;
  for (const std::string& name : on_nodes) {
    const std::optional<ResumePoint> point = ResumePoint::of_node_name(name);
    if (point && is_on_line(*point)) {
      order.push_back(*point);
    } else if (point) {
      furthest_stray_ = std::max(furthest_stray_, {point->position});
    }
  }
  for (const HistoryEntry& entry : main.entries()) {
    if (!entry.superseded && !(found_ && found_->left_behind.contains(entry.commit_name())))
      order.push_back({entry.position});
  }
  std::ranges::stable_sort(order, std::greater(), &ResumePoint::position);
  return order;
}

Branch::Start Branch::start_from(const std::optional<ResumePoint>& point, const History& main) {
  Start start{point ? std::optional(point->position) : std::nullopt};
  own_ = {.id = new_branch_id()};
  if (point && point->is_on_nodes()) {
    const BranchRecord& found = found_.value();
    start = {std::nullopt, false};
    for (const HistoryEntry& entry : main.entries()) {
      if (!entry.counts() || entry.position > point->position ||
          found.left_behind.contains(entry.commit_name()))
        continue;
      start = {entry.position, entry.position == point->position &&
                                   branch_of(entry.summary.save_id) == branch_of(point->node_save)};
    }
    std::ranges::copy_if(found.ancestors, std::back_inserter(own_.ancestors),
                         [&](const ResumePoint& it) {
                           return it.position < point->position && it.position > start.parent;
                         });
    own_.ancestors.push_back(*point);
  }
  for (const HistoryEntry& entry : main.entries()) {
    own_.sequence = std::max(own_.sequence, entry.record.sequence);
    if (entry.counts() && entry.position > start.parent)
      own_.left_behind.insert(entry.commit_name());
  }
  replaces_ = found_id_;
  is_current_ = false;
  return start;
}

std::optional<BranchRecord> Branch::read_own_record() const {
  std::optional<BranchRecord> record = read_branch_record(run_);
  if (!record || record->id == own_.id || record->id == replaces_) return record;
  throw ConflictError(
      formatted("another writer has saved {} to its nodes, such as another life of this job. Stop "
                "one of the two. To continue from the furthest step, call restore()",
                run_.quoted()));
}

void Branch::check_current() const { read_own_record(); }

void Branch::make_current() {
  if (is_current_) return;
  check_current();
  write_branch_record(run_, own_);
  is_current_ = true;
}

void Branch::mark_persisted() {
  std::optional<BranchRecord> record = read_own_record();
  if (record && !std::exchange(record->is_persisted, true)) write_branch_record(run_, *record);
}

}  // namespace torchcairn
