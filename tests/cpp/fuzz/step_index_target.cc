// The input is a run's steps.index without its hash.
#include <stdexcept>

#include "format/hash.h"
#include "format/names.h"
#include "fuzz/harness.h"
#include "run/retention.h"
#include "run/step_index.h"

namespace torchcairn::fuzz {
namespace {

// Asks what a manager would, since it believes the records of an index that it has accepted.
void consult(const History& history) {
  history.latest_step();
  history.steps();
  succeeds([&] { history.to_read(); });
  succeeds([&] { history.best(history.ranking("", std::nullopt)); });
  ManagerOptions options;
  options.keep_last = 1;
  succeeds([&] { expired_steps(history, options); });
}

bool run(std::string_view input) {
  parse_index(input);  // As a file that is damaged or cut short.
  const History parsed = parse_index(hash_of(input).append(input));
  if (parse_index(index_of(parsed)).steps() != parsed.steps())
    throw std::logic_error("the index reads back");
  std::vector<Step> entries = parsed.entries();
  RunRecord record;
  mark_superseded(Location::resolve("/run"), record, entries);
  mark_diverged(entries);
  consult(History::of(std::move(entries)));
  return !parsed.entries().empty();
}

std::string save_id_at(int64_t step) {
  return std::string(new_save_id().size(), static_cast<char>('0' + step));
}

std::string seed_of(const std::vector<std::optional<StepRecord>>& records) {
  std::vector<Step> entries;
  for (const std::optional<StepRecord>& record : records) {
    const Position position{std::ssize(entries) + 1};
    Step entry{.name = position.directory_name(), .position = position, .readable = true};
    entry.summary.save_id = save_id_at(entry.position.step);
    entry.summary.record = record;
    entries.push_back(std::move(entry));
  }
  return index_of(History::of(std::move(entries))).substr(kHashSize);
}

std::vector<std::string> seeds() {
  const std::string second = "2/" + save_id_at(2);
  const StepRecord ranked{.step = 1, .sequence = 1, .metrics = {{"loss", 0.5}}, .metric = "loss"};
  return {seed_of({ranked, StepRecord{.step = 2, .sequence = 2, .loops = {{"epochs", 1}}},
                   StepRecord{.step = 3,
                              .sequence = 3,
                              .resumed_from = 1,
                              .directory_hash = "hash",
                              .rolled_back = {second}},
                   StepRecord{.step = 4, .sequence = 4, .reinstated = {second}}}),
          seed_of({ranked, StepRecord{.step = 2, .sequence = 2, .superseded = {1}}}),
          seed_of({std::nullopt})};
}

}  // namespace

const Target kStepIndex = {run, seeds};

}  // namespace torchcairn::fuzz
