#include "cli/input.h"

#include "base/text.h"
#include "cli/terminal.h"
#include "format/receipts.h"
#include "run/bases.h"
#include "torchcairn/errors.h"

namespace torchcairn::cli {

Location existing_directory(const std::string& path) {
  Location directory = Location::resolve(path);
  const std::optional<FileInfo> info = directory.stat();
  if (!info) throw NotFoundError(directory.quoted() + " does not exist");
  if (!info->is_directory) {
    throw InvalidArgumentError(directory.quoted() + " is a file, not the directory of a run");
  }
  return directory;
}

History survey_loosely(const Location& location) {
  History history = survey_if_run(location);
  const bool may_hold_others = history.entries().empty() && !has_manifest(location) &&
                               location.stat().value_or(FileInfo()).is_directory;
  const std::optional<Naming> naming =
      may_hold_others ? Naming::loosest_in(location) : std::nullopt;
  return naming ? History::survey(location, naming) : std::move(history);
}

std::vector<std::string> checkpoints_of_run(const Location& location) {
  const History history = survey_loosely(location);
  const Bases bases(history.entries());
  std::vector<std::string> paths;
  for (const Step& step : history.entries()) {
    if (bases.is_orphan(step)) continue;
    if (step.standing == Standing::kCommitted || history.naming().is_guess())
      paths.push_back((location / step.name).path());
  }
  for (const Step& step : history.steps_named_otherwise(location))
    paths.push_back((location / step.name).path());
  return paths;
}

std::string delta_text(const Summary& summary) {
  const std::optional<DeltaSummary>& delta = summary.delta;
  if (!delta) return "";
  return formatted("{}, {:.3g}% changed",
                   delta->is_needed ? "delta from " + printable(delta->base_name) : "anchor",
                   100 * delta->share_changed());
}

std::string checkpoint_at(const Address& address) {
  const Located found = locate(address);
  if (found.position && !parse_int(address.step)) {
    complain(formatted("{} is a run: using its {} checkpoint, {}",
                       Location::resolve(address.path).quoted(), address.step,
                       found.position->to_string()));
  }
  return found.location.path();
}

Address only_address(const std::string& path, const Common& common) {
  if (common.steps.size() > 1) throw InvalidArgumentError("this command takes one --step");
  return addresses_of({path}, common.steps).at(0);
}

KeyChoice key_choice(const Common& common) {
  KeyChoice choice{.select = common.select, .exclude = common.exclude};
  for (const std::string& rule : common.renames) {
    const size_t equals = rule.find('=');
    if (equals == std::string::npos)
      throw InvalidArgumentError(formatted("--rename takes OLD=NEW, not {}", quote(rule)));
    choice.rename[rule.substr(0, equals)] = rule.substr(equals + 1);
  }
  choice.has_patterns = !choice.empty();
  return choice;
}

Input::Input(const Address& address, const Common& common) : path_(checkpoint_at(address)) {
  const Location location = Location::resolve(path_);
  Found found = find_checkpoint(location, common.select);
  format_ = found.format();
  source_ = open_found(location, std::move(found));
  source_->hold();
}

}  // namespace torchcairn::cli
