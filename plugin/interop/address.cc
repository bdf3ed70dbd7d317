#include "interop/address.h"

#include "base/log.h"
#include "base/text.h"
#include "format/receipts.h"
#include "interop/find.h"
#include "run/lineage.h"

namespace torchcairn {
namespace {

const Step& best_step_of(const History& history, const Location& run) {
  const Ranking ranking = history.ranking();
  if (const Step* best = history.best(ranking)) return *best;
  throw NotFoundError(formatted("{} has no best step: {}. Name a step by its number", run.quoted(),
                                ranking.metric.empty()
                                    ? "its manager was given no metric"
                                    : "none was saved with the metric " + quote(ranking.metric)));
}

void check_latest(const Step& step, const History& history, const Location& run, Use use) {
  if (step.diverged) {
    const Step* finite = last_finite_step(history.entries());
    throw DivergenceError(formatted(
        "{}. Name a step by its number{}", divergence_text(step, run),
        finite == nullptr ? "" : formatted(". The last finite one is {}", finite->position.step)));
  }
  if (const auto& line = history.record().nodes; !line || line->is_known_to_be_closed()) return;
  if (use == Use::kResuming) {
    throw AlreadyExistsError(formatted(
        "{} may have newer steps on its nodes. To resume from those, open a manager with its "
        "node_directory. To go on from {}, restore from {}",
        run.quoted(), step.to_string(), (run / step.name).quoted()));
  }
  log_warning(formatted("reading {} of {}, which may have newer steps on its nodes",
                        step.to_string(), run.quoted()));
}

}  // namespace

bool holds_a_model(const Location& location) {
  try {
    find_checkpoint(location);
    return true;
  } catch (const NotFoundError&) {
    return false;
  }
}

const Step& numbered_step_of(const History& history, const Location& run, int64_t step) {
  if (const Step* found = history.find({step})) return *found;
  std::vector<std::string> steps;
  for (const int64_t known : history.steps()) steps.push_back(std::to_string(known));
  std::ranges::reverse(steps);
  throw NotFoundError(formatted("{} has no step {}. It has {}", run.quoted(), step,
                                steps.empty() ? "none yet" : join_first(steps, 20)));
}

History survey_if_run(const Location& location) {
  if (has_manifest(location)) return History();
  const std::optional<FileInfo> info = location.stat();
  return info && info->is_directory ? History::survey(location) : History();
}

Located locate(const Address& address) {
  const std::optional<int64_t> number = parse_int(address.step);
  if (!number && address.step != "latest" && address.step != "best") {
    throw InvalidArgumentError(
        formatted("step takes 'latest', 'best' or a number, not {}", quote(address.step)));
  }
  const Location location = Location::resolve(address.path);
  const History history = survey_if_run(location);
  if (address.step == "latest" && history.naming().is_guess() && holds_a_model(location))
    return {location};
  const Step* step = number ? nullptr : history.to_read();
  if (address.step != "latest" && history.entries().empty()) {
    throw NotFoundError(formatted("{} is not the directory of a run, so it has no step {}",
                                  location.quoted(), quote(address.step)));
  }
  if (number) step = &numbered_step_of(history, location, *number);
  if (address.step == "best") step = &best_step_of(history, location);
  if (address.use != Use::kLooking && address.step == "latest" && step != nullptr)
    check_latest(*step, history, location, address.use);
  return step == nullptr ? Located{location} : Located{location / step->name, step->position};
}

std::vector<Address> addresses_of(const std::vector<std::string>& paths,
                                  const std::vector<std::string>& steps) {
  if (steps.size() > 1 && paths.size() != 1 && paths.size() != steps.size()) {
    throw InvalidArgumentError(
        formatted("{} steps do not go with {} paths. Give one step, or one for each path",
                  steps.size(), paths.size()));
  }
  std::vector<Address> addresses;
  for (size_t i = 0; i < std::max(paths.size(), steps.size()) && !paths.empty(); ++i) {
    addresses.push_back({paths[i % paths.size()]});
    if (!steps.empty()) addresses.back().step = steps[i % steps.size()];
  }
  const auto is_run = [](const Address& address) {
    return !survey_if_run(Location::resolve(address.path)).entries().empty();
  };
  if (steps.size() == 1 && steps[0] != "latest" && std::ranges::any_of(addresses, is_run)) {
    for (Address& address : addresses) address.step = is_run(address) ? address.step : "latest";
  }
  return addresses;
}

}  // namespace torchcairn
