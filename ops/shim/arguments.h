// Keyword arguments to options, and results to plain values. An argument that is absent or None
// leaves the option at its default.
#pragma once

#include "checkpoint/restore.h"
#include "format/summary.h"
#include "torchcairn/manager_options.h"

namespace torchcairn::shim {

std::vector<std::string> to_strings(const Value& list);
Metrics to_metrics(const Value& metrics);

IoOptions io_options(const Value& arguments);
SaveOptions save_options(const Value& arguments);
LoadOptions load_options(const Value& arguments);
RestoreRequest restore_request(const Value& arguments);
ManagerOptions manager_options(const Value& arguments);

template <typename T>
Value to_value(const std::optional<T>& maybe) {
  return maybe ? Value(*maybe) : Value();
}
Value to_value(const std::optional<Recovery>& recovery);
Value to_value(const Status& status);
Value to_value(const CheckpointInfo& info);

}  // namespace torchcairn::shim
