// Python's keyword arguments, checked for their types. None leaves an option at its default.
#pragma once

#include "base/progress_meter.h"
#include "checkpoint/restore.h"
#include "private/key_arguments.h"
#include "public/restore_arguments.h"
#include "run/tier.h"

namespace torchcairn::ops {

struct IoArguments : torch::CustomClassHolder {
  IoOptions options;
  std::shared_ptr<ProgressMeter> meter = std::make_shared<ProgressMeter>();

  // Options that move the meter, and keep it alive.
  IoOptions metered() const {
    return meter->follow(options, [kept = meter] {});
  }
};

// Finding a group may connect to its store, so these keep its name until a task resolves them.
struct SaveArguments : torch::CustomClassHolder {
  SaveOptions options;
  GroupName group;
  StepPlan wishes;  // A library's. See ManagerCore::save().
  Maybe<std::string>
      previous;  // Outside a run: the checkpoint whose files it may reuse, if not empty.

  SaveOptions resolve() const;
};

struct RestoreArguments : torch::CustomClassHolder {
  RestoreRequest request;
  GroupName group;

  RestoreRequest resolve() const;
};

template <typename Option, typename Argument>
void assign_if_given(Option& option, const Maybe<Argument>& argument) {
  if (argument) option = *argument;
}

// Both throw InvalidArgumentError, naming `option`.
DType to_dtype(std::string_view option, const std::string& name);
size_t to_size(std::string_view option, int64_t number);

}  // namespace torchcairn::ops
