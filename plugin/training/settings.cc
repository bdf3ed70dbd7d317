#include "training/settings.h"

#include <cmath>
#include <csignal>
#include <cstdlib>

#include "base/language.h"
#include "base/text.h"
#include "format/names.h"
#include "torchcairn/errors.h"
#include "training/signals.h"

namespace torchcairn {
namespace {

void require(bool holds, const std::string& complaint) {
  if (!holds) throw InvalidArgumentError(complaint);
}

void require_at_least(std::optional<int64_t> number, int64_t least, std::string_view name) {
  require(number.value_or(least) >= least,
          formatted("{} must be at least {}, not {}", name, least, number.value_or(0)));
}

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(*-mt-unsafe): there is no other way to read it.
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

}  // namespace

void check_manager_options(const ManagerOptions& options) {
  require_at_least(options.keep_last, 0, "keep_last");
  require_at_least(options.keep_period, 1, "keep_period");
  require_at_least(options.keep_best, 1, "keep_best");
  require_at_least(options.every_steps, 1, "every_steps");
  require(options.every_seconds.value_or(0) >= 0, "every_seconds must be 0 or more");
  require(!options.overhead || (*options.overhead > 0 && *options.overhead < 1),
          "overhead is a share of the time between 0 and 1, such as 0.01");
  require(!options.keep_best || !options.metric.empty(),
          "keep_best needs the name of a metric to rank by");
  require(!(options.overwrite && options.resume.value_or(false)),
          "resume and overwrite exclude each other");
  require(!(options.overwrite && options.read_only), "read_only and overwrite exclude each other");
  require_at_least(options.copies, 1, "copies");
  require_at_least(options.persist_every, 1, "persist_every");
  const bool has_nodes = options.node_directory.has_value();
  require(has_nodes || (!options.copies && !options.persist_every),
          "copies and persist_every need a node_directory");
  for (const int signal : options.save_on_signals) {
    require(is_watchable(signal),
            formatted("save_on_signals has {}, which is no signal that a job can outlive", signal));
  }
}

std::optional<MetricMode> metric_mode_named(const std::optional<std::string>& name) {
  if (!name) return std::nullopt;
  require(name == "min" || name == "max", "mode must be 'min' or 'max', not " + quote(*name));
  return name == "min" ? MetricMode::kMin : MetricMode::kMax;
}

std::vector<int> signals_to_save_on(const ManagerOptions& options) {
  std::vector<int> signals = options.save_on_signals;
  if (options.save_on_sigterm) signals.push_back(SIGTERM);
  return signals;
}

std::optional<std::string> settings_from_environment(ManagerOptions& options) {
  const std::optional<std::string> root = environment_variable("TORCHCAIRN_ROOT");
  const std::optional<std::string> job = environment_variable("TORCHCAIRN_JOB_ID");
  if (!root) {
    require(!job, "TORCHCAIRN_JOB_ID is set, so TORCHCAIRN_ROOT must be too");
    require(options.optional,
            "the manager has no directory, and TORCHCAIRN_ROOT is not set. To train without saving "
            "anything, pass " +
                flag_text("optional", true));
    return std::nullopt;
  }
  require(!root->empty(), "TORCHCAIRN_ROOT is empty. Set it to a directory or a URL");
  // Without an id, one job could resume another's run.
  require(job && is_bare_name(*job),
          formatted("TORCHCAIRN_JOB_ID must be a name without slashes, but is {}",
                    job ? quote(*job) : "not set"));
  if (const std::optional<std::string> interval = environment_variable("TORCHCAIRN_INTERVAL")) {
    const double seconds = parse_double(*interval).value_or(-1);
    require(seconds >= 0 && std::isfinite(seconds),
            "TORCHCAIRN_INTERVAL must be a number of seconds, not " + quote(*interval));
    if (!options.every_seconds) options.every_seconds = seconds;
  }
  return formatted("{}{}{}", *root, root->ends_with('/') ? "" : "/", job.value_or(""));
}

}  // namespace torchcairn
