#include "serving/run_watch.h"

#include <ranges>

#include "base/text.h"
#include "format/names.h"

namespace torchcairn {

bool RunWatch::has_changed(const Location& run, const History& history) {
  seen_ = telling_names(run, history);
  std::ranges::sort(seen_);
  // Whoever repairs a manifest puts it under the name that it had.
  const auto is_damaged = [](const Step& step) {
    return step.standing == Standing::kCommitted && !step.readable;
  };
  if (seen_ == accepted_ && std::ranges::none_of(history.entries(), is_damaged)) return false;
  accepted_.reset();
  return true;
}

// All of a small run's. Of a large one, those at its top, and those where the next change will be.
std::vector<std::string> RunWatch::telling_names(const Location& run, const History& history) {
  constexpr size_t kNamesInTwoRequests = 2000;
  FileSystem& fs = run.fs();
  if (!has_many_files_ && history.has_few_files()) {
    if (std::optional<std::vector<std::string>> all = fs.files_below(run.path())) {
      has_many_files_ = all->size() >= kNamesInTwoRequests;
      if (!has_many_files_) return std::move(*all);
    }
  }
  std::vector<std::string> names = fs.names(run.path());
  const size_t at_top = names.size();
  const Step* latest = history.latest();
  const auto add = [&](const Step& step, std::string_view prefix) {
    for (const FileInfo& entry : fs.list_starting_with((run / step.name).path(), prefix))
      names.push_back(formatted("{}/{}", step.name, entry.name));
  };
  for (const Step& step : history.unfinished()) {
    if (latest == nullptr || step.position > latest->position) add(step, "");
  }
  if (latest != nullptr && names.size() == at_top) add(*latest, kReceiptPrefix);
  return names;
}

}  // namespace torchcairn
