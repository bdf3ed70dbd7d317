#include "training/loops.h"

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {

bool Loops::enter(const std::string& name) {
  const std::string parent = open_.empty() ? "" : open_.back().path;
  if (name.empty() || name.find('/') != std::string::npos ||
      ("/" + parent + "/").find("/" + name + "/") != std::string::npos) {
    throw InvalidArgumentError(
        formatted("the loop name {} is empty, has a slash or is an enclosing loop's. Give each "
                  "nested loop a name of its own",
                  quote(name)));
  }
  const std::string path = parent.empty() ? name : formatted("{}/{}", parent, name);
  // A run that was saved step by step goes on after its last step.
  if (!entered_any_ && finished_.empty() && resumed_in_.empty()) finished_[path] = steps_;

  const bool is_on_the_way = resumed_in_.empty() || (resumed_in_ + "/").starts_with(path + "/");
  open_.push_back({path, !is_on_the_way && finished_.contains(path)});
  finished_.try_emplace(path, 0);
  const bool restores_again = resumed_in_ == path && entered_any_;
  if (resumed_in_ == path) resumed_in_.clear();
  entered_any_ = true;
  return restores_again;
}

void Loops::leave() {
  if (!open_.empty()) open_.pop_back();
}

std::optional<int64_t> Loops::next_round() {
  rolled_back_ = false;
  if (open_.empty() || open_.back().skipped) return std::nullopt;
  active_ = open_.back().path;
  const auto finished = finished_.find(active_);
  return finished == finished_.end() ? 0 : finished->second;
}

bool Loops::finish_round() {
  if (open_.empty() || rolled_back_) return false;
  const std::string& path = open_.back().path;
  ++finished_[path];
  ++steps_;
  resumed_in_.clear();
  std::erase_if(finished_, [&](const auto& loop) { return loop.first.starts_with(path + "/"); });
  return true;
}

void Loops::count_round(const StepRecord& record) {
  finished_ = record.loops;
  steps_ = record.step + 1;
}

void Loops::write_to(StepRecord& record) const {
  record.loops = finished_;
  record.active_loop = open_.empty() ? active_ : open_.back().path;
}

void Loops::resume(const StepRecord& record, int64_t step) {
  // Going back to a step of an inner loop, such as a fold's best, stays within the round.
  const std::string path = open_.empty() ? "" : open_.back().path;
  const auto saved = record.loops.find(path);
  const bool same_round = saved != record.loops.end() && saved->second == finished_[path] &&
                          record.active_loop.starts_with(path + "/");
  rolled_back_ = !open_.empty() && !same_round;
  finished_ = record.loops;
  active_ = record.active_loop;
  steps_ = step + 1;
  resumed_in_ = open_.empty() ? record.active_loop : "";
  entered_any_ = !open_.empty();
}

}  // namespace torchcairn
