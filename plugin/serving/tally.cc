#include "serving/tally.h"

#include <algorithm>

#include "base/text.h"

namespace torchcairn {
namespace {

Value name_as_value(const StepName& step) {
  return Value::list({Value::bytes(step.commit), step.number, Value::bytes(step.path)});
}

StepName step_name_in(const Value& value) {
  const Value::List& parts = value.as_list();
  return {parts.at(0).as_string(), parts.at(1).as_int(), parts.at(2).as_string()};
}

}  // namespace

Value Ballot::to_value() const {
  Value::List rejected;
  for (const auto& [step, failure, rank] : rejections)
    rejected.push_back(Value::list({name_as_value(step), Value::bytes(failure.encoded()), rank}));
  return Value::list({wish ? name_as_value(*wish) : Value(), has_read_it, Value::list_of(unused),
                      Value::list(std::move(rejected)),
                      complaint ? Value::bytes(complaint->encoded()) : Value()});
}

Ballot Ballot::of(const Value& value) {
  const Value::List& parts = value.as_list();
  Ballot ballot{.has_read_it = parts.at(1).as_bool()};
  if (!parts[0].is_none()) ballot.wish = step_name_in(parts[0]);
  for (const Value& key : parts.at(2).as_list()) ballot.unused.push_back(key.as_string());
  for (const Value& rejection : parts.at(3).as_list()) {
    const Value::List& fields = rejection.as_list();
    ballot.rejections.push_back({step_name_in(fields.at(0)),
                                 Failure::decoded(fields.at(1).as_string()),
                                 static_cast<int>(fields.at(2).as_int())});
  }
  if (!parts.at(4).is_none()) ballot.complaint = Failure::decoded(parts[4].as_string());
  return ballot;
}

void Tally::add(int rank, Ballot ballot) {
  std::ranges::sort(ballot.unused);
  if (rank == 0) common_ = {.has_read_it = true, .unused = ballot.unused};
  std::erase_if(common_.unused, [&](const std::string& key) {
    return !std::ranges::binary_search(ballot.unused, key);
  });
  if (ballot.wish) wishes_.push_back(*ballot.wish);
  common_.has_read_it &= ballot.has_read_it && wishes_.back().commit == wishes_.front().commit;
  if (!common_.complaint) common_.complaint = std::move(ballot.complaint);
  for (Rejection& rejection : ballot.rejections) {
    rejection.rank = rank;
    const auto is_same = [&](const Rejection& it) {
      return it.step.commit == rejection.step.commit;
    };
    if (std::ranges::none_of(common_.rejections, is_same))
      common_.rejections.push_back(std::move(rejection));
  }
}

// A key is unused only if no rank uses it, as when each is a stage of a pipeline.
Ballot Tally::result() const {
  Ballot result = common_;
  result.unused.clear();
  if (common_.has_read_it) {
    if (common_.unused.empty()) return result.wish = wishes_[0], result;
    const std::string message = formatted(
        "its weights do not fit the model: no rank uses {}. Use select to name other weights, or "
        "exclude for keys that the model is to do without",
        join_first(common_.unused, 5));
    result.rejections.push_back({wishes_[0], {ErrorKind::kMismatch, message}, -1});
    result.has_read_it = false;
  }
  for (const StepName& wish : wishes_) {
    const auto is_it = [&](const Rejection& it) { return it.step.commit == wish.commit; };
    if (!result.wish && std::ranges::none_of(result.rejections, is_it)) result.wish = wish;
  }
  return result;
}

}  // namespace torchcairn
