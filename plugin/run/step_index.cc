#include "run/step_index.h"

#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "format/codec.h"
#include "format/sealed.h"

namespace torchcairn {
namespace {

constexpr size_t kFewestIndexed = 16;
constexpr uint64_t kCommitsBetweenWrites = 2;

bool keeps_index(const Location& run) { return run.is_on_object_store(); }

}  // namespace

// The index is a list of each step and its summary in turn.
std::string index_of(const History& history) {
  Value::List items;
  for (const Step& step : history.entries()) {
    if (!step.readable || step.position.recovery) continue;
    Summary summary = step.summary;
    summary.metadata = {};
    items.emplace_back(step.position.step);
    items.emplace_back(encode(summary));
  }
  return seal(Value::list(std::move(items)));
}

History parse_index(std::string_view bytes) {
  std::vector<Step> steps;
  try {
    const Value list = unseal(bytes);
    const Value::List& items = list.as_list();
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      const Position position{items[i].as_int()};
      Step step{.name = position.directory_name(), .position = position, .readable = true};
      if (!steps.empty() && steps.back().position >= step.position) return {};
      decode(items[i + 1].as_string(), step.summary);
      step.record = step.summary.record.value_or(StepRecord());
      steps.push_back(std::move(step));
    }
  } catch (const CheckpointError&) {
    return {};
  }
  return History::of(std::move(steps));
}

History read_index(const Location& run) {
  if (!keeps_index(run)) return {};
  try {
    const auto file = (run / kIndexName).open();
    return parse_index(read_range(*file, 0, std::min(file->size(), kMaxSectionBytes)));
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError&) {
    return {};
  }
}

void update_index(const Location& run, const History& history, size_t pruned) {
  const Step* latest = history.latest();
  const size_t count = history.entries().size();
  if (!keeps_index(run) || latest == nullptr || count + pruned < kFewestIndexed) return;
  try {
    if (count < kFewestIndexed) {
      remove_index(run);
    } else if (latest->record.sequence % kCommitsBetweenWrites == 0) {
      write_file(run / kIndexName, index_of(history));
    }
  } catch (const CheckpointError& error) {
    log_info(formatted("the run's index stays as it was: {}", error.message()));
  }
}

void remove_index(const Location& run) {
  if (keeps_index(run)) run.fs().remove((run / kIndexName).path());
}

}  // namespace torchcairn
