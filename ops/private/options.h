// Python's keyword arguments. Each class has a table of the options that it takes.
#pragma once

#include "base/progress_meter.h"
#include "private/key_arguments.h"
#include "private/option_table.h"
#include "public/restore_arguments.h"
#include "restore/restore.h"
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

}  // namespace torchcairn::ops
