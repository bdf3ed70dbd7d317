#pragma once

#include "torchcairn/manager_options.h"

namespace torchcairn {

// Throws InvalidArgumentError, naming the option.
void check_manager_options(const ManagerOptions& options);

// "min" or "max", as the runtimes without enums say it. Throws InvalidArgumentError.
std::optional<MetricMode> metric_mode_named(const std::optional<std::string>& name);

// From save_on_sigterm and save_on_signals.
std::vector<int> signals_to_save_on(const ManagerOptions& options);

// For a manager without a directory: takes one from TORCHCAIRN_ROOT and TORCHCAIRN_JOB_ID, and the
// interval from TORCHCAIRN_INTERVAL. Nothing if there is no root and the manager is optional.
// Throws InvalidArgumentError, naming the variable.
std::optional<std::string> settings_from_environment(ManagerOptions& options);

}  // namespace torchcairn
