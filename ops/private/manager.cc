#include "analysis/diff.h"
#include "base/text.h"
#include "private/options.h"
#include "private/restoration.h"
#include "private/saving.h"
#include "private/task.h"
#include "private/wire.h"
#include "torchcairn/distributed.h"
#include "training/epoch_loop.h"
#include "training/settings.h"

namespace torchcairn::ops {
namespace {

struct Core : torch::CustomClassHolder, ManagerCore {
  using ManagerCore::ManagerCore;
};
using ManagerSelf = const Pointer<Core>&;
using Live = const Pointer<StateDescription>&;
using Count = Maybe<int64_t>;
using MetricsDict = Maybe<c10::Dict<std::string, double>>;

struct Loop : torch::CustomClassHolder {
  Loop(Pointer<Core> owner, Count count, std::string name)
      : manager(std::move(owner)), loop(*manager, count, std::move(name)) {}
  Pointer<Core> manager;
  EpochLoop loop;
};

struct ManagerArguments : torch::CustomClassHolder {
  ManagerOptions options;
  Pointer<SaveArguments> save;
};

Pointer<ManagerArguments> manager_arguments(Pointer<SaveArguments> save) {
  auto arguments = c10::make_intrusive<ManagerArguments>();
  arguments->save = std::move(save);
  return arguments;
}

// A name for the group that will carry the copies. No earlier life of the job has used it.
Pointer<CallTask> name_transport(const Pointer<ManagerArguments>& arguments) {
  return task([=] {
    const SaveOptions options = arguments->save->resolve();
    return GroupOperation(options.group, "opening of a manager with a node_directory",
                          options.timeout)
        .from_first(Round::kLast, [] { return Value("torchcairn/" + random_hex(16)); })
        .as_string();
  });
}

Pointer<CallTask> open_manager(const Pointer<ManagerArguments>& arguments,
                               const Maybe<std::string>& directory, const GroupName& transport,
                               Live description, const Maybe<std::string>& prefix,
                               const std::string& marker) {
  return task([=, live = description->state()] {
    ManagerOptions options = arguments->options;
    options.save = arguments->save->resolve();
    if (transport) options.transport = process_group_transport(*transport);
    if (prefix) {
      return c10::make_intrusive<Core>(
          directory, std::move(options), nullptr,
          prefix->empty() ? Naming::none() : Naming(prefix, "", marker));
    }
    return c10::make_intrusive<Core>(directory, std::move(options),
                                     [&] { return std::move(live->get()); });
  });
}

// Even a quick call can block, behind another thread's save.
Pointer<CallTask> in_turn(ManagerSelf self, const auto& work) {
  return task([self, work] {
    const std::scoped_lock turn(self->turn());
    return work();
  });
}

Pointer<CallTask> restore_step(ManagerSelf self, Live description,
                               const Pointer<RestoreArguments>& arguments, Count step) {
  return in_turn(self, [=, live = description->state()]() -> c10::IValue {
    RestoreRequest request = arguments->resolve();
    request.options = self->restore_options(std::move(request.options));
    Maybe<Restored> restored = self->restore(step, live->describer(), request);
    if (!restored) return {};
    return c10::ivalue::Tuple::create(to_restoration(std::move(*restored), *live, request),
                                      self->restored()->step);
  });
}

Pointer<CallTask> choose_step(ManagerSelf self, Count step, Count before,
                              const std::string& folder) {
  return in_turn(self, [=] {
    const Maybe<ShownFiles> shown =
        self->choose(step, before, {.folder = folder, .are_alike = hold_same_tensors});
    return to_wire(shown ? value_of(*shown) : Value());
  });
}

Pointer<CallTask> fetch_data(ManagerSelf self, const std::string& folder) {
  return in_turn(self,
                 [=] { self->run().show_start({folder, /*wants_data=*/true, hold_same_tensors}); });
}

Pointer<CallTask> restore_part(ManagerSelf self, Live description,
                               const Pointer<RestoreArguments>& arguments) {
  return in_turn(self, [=, live = description->state()] {
    RestoreRequest request = arguments->resolve();
    request.options = self->restore_options(std::move(request.options));
    request.checked_exclusions = request.options.exclude;
    return to_restoration(self->run().restore_start(live->describer(), request), *live, request);
  });
}

Pointer<CallTask> save_step(ManagerSelf self, Live description,
                            const Pointer<SaveArguments>& extras, const MetricsDict& metrics) {
  return in_turn(self, [=, live = description->state()] {
    self->save([live] { return live->take_for_save(); }, to_map(metrics), extras->options,
               extras->wishes);
    return to_handle(self->in_flight());
  });
}

Pointer<CallTask> save_what_can_be_stored(ManagerSelf self, Live description,
                                          const Pointer<SaveArguments>& extras,
                                          const MetricsDict& metrics) {
  return in_turn(self, [=, live = description->state()] {
    self->save_what_can_be_stored([live] { return std::move(live->get()); }, to_map(metrics),
                                  extras->options);
  });
}

Pointer<CallTask> prepare(ManagerSelf self, Live description) {
  return in_turn(self, [=, live = description->state()] {
    self->prepare([live] { return std::move(live->get()); }, /*is_complete=*/false);
  });
}

// The value of the run's metric is left out where need_of() allows that.
Metrics with_stand_in(ManagerSelf self, Metrics metrics, bool has_metric) {
  if (has_metric)
    metrics.try_emplace(self->options().metric, std::numeric_limits<double>::quiet_NaN());
  return metrics;
}

// With kNothing, the call has been made.
int64_t offer_step(ManagerSelf self, int64_t step, bool force, bool has_metric) {
  using enum ManagerCore::Need;
  const std::unique_lock turn(self->turn(), std::try_to_lock);
  ManagerCore::Need need = turn ? self->need_of(step, has_metric) : kMetrics;
  if (need == kNothing && force) need = kCall;
  if (need == kNothing) self->step_is_due(step, false, with_stand_in(self, {}, has_metric));
  return static_cast<int64_t>(need);
}

Pointer<CallTask> step_is_due(ManagerSelf self, int64_t step, bool force, bool has_metric,
                              const MetricsDict& metrics, bool has_extras) {
  return in_turn(self, [=] {
    return self->step_is_due(step, force, with_stand_in(self, to_map(metrics), has_metric),
                             has_extras);
  });
}

Pointer<CallTask> check_unsaved_step(ManagerSelf self, Live description) {
  return in_turn(self, [=, live = description->state()] {
    self->check_unsaved_step([live] { return std::move(live->get()); });
  });
}

Pointer<CallTask> last_step_is_due(ManagerSelf self, int64_t closing) {
  return in_turn(
      self, [=] { return self->last_step_is_due(static_cast<ManagerCore::Closing>(closing)); });
}

Pointer<CallTask> close_core(ManagerSelf self, int64_t closing) {
  return in_turn(self, [=] { self->close(static_cast<ManagerCore::Closing>(closing)); });
}

Pointer<CallTask> recovery(ManagerSelf self) {
  return in_turn(self, [=] {
    const Maybe<Recovery> point = self->recovery();
    return point ? c10::IValue(std::tuple(point->epoch, point->batch)) : c10::IValue();
  });
}

// Rows of SaveCost's fields.
auto commits_of(ManagerSelf self, bool only_new) {
  std::vector<SaveCost> costs;
  if (only_new) {
    costs = self->costs().take_commits();
  } else if (const Maybe<SaveCost> last = self->costs().last_commit()) {
    costs = {*last};
  }
  Value::List rows;
  for (const SaveCost& it : costs) {
    rows.push_back(Value::list({it.step, it.stall_seconds, it.durable_seconds,
                                static_cast<int64_t>(it.bytes_written),
                                static_cast<int64_t>(it.bytes_shared), it.is_recovery}));
  }
  return to_wire(Value::list(std::move(rows)));
}

// Each lambda type that is registered costs seconds to compile, so these methods share one.
auto query(c10::IValue (*look)(const ManagerCore&)) {
  return [look](ManagerSelf self) { return task([=] { return look(*self); }); };
}

void define_core(torch::Library& library) {
  using c10::IValue;
  using torch::arg;
  library.class_<Core>("_Manager")
      .def("directory",
           [](ManagerSelf self) {
             return to_wire(self->directory() ? Value::bytes(self->directory()->path()) : Value());
           })
      .def("signals",
           [](ManagerSelf self) {
             const auto signals =
                 self->directory() ? signals_to_save_on(self->options()) : std::vector<int>();
             return Ints(signals.begin(), signals.end());
           })
      .def("should_stop", [](ManagerSelf self) { return self->should_stop(); })
      .def("hand_on_signals",
           [](ManagerSelf self, const Ints& skipped) {
             self->hand_on_signals({skipped.begin(), skipped.end()});
           })
      .def("take_exit_code", [](ManagerSelf self) { return Count(self->take_exit_code()); })
      .def("begin_stall", [](ManagerSelf self) { self->costs().begin_stall(); })
      .def("end_stall", [](ManagerSelf self) { self->costs().end_stall(); })
      .def("forget_missed_assets", [](ManagerSelf self) { self->missed_assets().begin_save(); })
      .def("add_missed_asset",
           [](ManagerSelf self, std::string reason) {
             self->missed_assets().add(std::move(reason));
           })
      .def("raise_missed_assets", [](ManagerSelf self) { self->missed_assets().raise(); })
      .def("add_cost",
           [](ManagerSelf self, int64_t step, const Pointer<Save>& save) {
             self->costs().add({step}, save->running->meter());
           })
      .def("commits", commits_of)
      .def("restore", restore_step)
      .def("finish_restore",
           [](ManagerSelf self) { return in_turn(self, [=] { self->finish_restore(); }); })
      .def("choose", choose_step)
      .def("fetch_data", fetch_data)
      .def("restore_part", restore_part)
      .def("furthest", query([](const ManagerCore& core) {
             const std::scoped_lock turn(core.turn());
             return core.furthest() ? IValue(core.furthest()->step) : IValue();
           }))
      .def("prepare", prepare)
      .def("offer_step", offer_step)
      .def("step_is_due", step_is_due, "",
           {arg("step"), arg("force"), arg("has_metric"), arg("metrics"), arg("has_extras")})
      .def("only_extras_are_due", [](ManagerSelf self) { return self->only_extras_are_due(); })
      .def("recovery_is_due",
           [](ManagerSelf self, int64_t epoch, int64_t batch, bool force) {
             return in_turn(self, [=] { return self->recovery_is_due({epoch, batch}, force); });
           },
           "", {arg("epoch"), arg("batch"), arg("force")})
      .def("save", save_step, "", {arg("live"), arg("extras"), arg("metrics")})
      .def("save_what_can_be_stored", save_what_can_be_stored, "",
           {arg("live"), arg("extras"), arg("metrics")})
      .def("report",
           [](ManagerSelf self, const MetricsDict& metrics) {
             return in_turn(self, [=] { self->report(to_map(metrics)); });
           },
           "", {arg("metrics")})
      .def("recovery", recovery)
      .def("steps", query([](const ManagerCore& core) { return IValue(core.history().steps()); }))
      .def("latest_step",
           query([](const ManagerCore& core) { return IValue(core.history().latest_step()); }))
      .def("best_step", query([](const ManagerCore& core) { return IValue(core.best().step); }))
      .def("best_metric", query([](const ManagerCore& core) { return IValue(core.best().metric); }))
      .def("last_finite_step",
           query([](const ManagerCore& core) { return IValue(core.last_finite_step()); }))
      .def("path",
           [](ManagerSelf self, int64_t step) {
             return task([=] { return to_wire(Value::bytes(self->path(step))); });
           },
           "", {arg("step")})
      .def("wait", [](ManagerSelf self) { return in_turn(self, [=] { self->wait(); }); })
      .def("has_unsaved_step",
           [](ManagerSelf self) { return in_turn(self, [=] { return self->has_unsaved_step(); }); })
      .def("check_unsaved_step", check_unsaved_step)
      .def("unsaved_best_is_due",
           [](ManagerSelf self) {
             return in_turn(self, [=] { return self->unsaved_best_is_due(); });
           })
      .def("last_step_is_due", last_step_is_due)
      .def("close", close_core);
}

}  // namespace

void define_manager(torch::Library& library) {
  using torch::arg;
  define_core(library);
  auto arguments = library.class_<ManagerArguments>("_ManagerArguments");
  OptionTable(
      arguments, +[](ManagerArguments& it) -> auto& { return it.options; })
      .row("keep_last", &ManagerOptions::keep_last)
      .row("keep_period", &ManagerOptions::keep_period)
      .row("keep_best", &ManagerOptions::keep_best)
      .row("metric", &ManagerOptions::metric)
      .row("mode", &ManagerOptions::mode)
      .row("every_steps", &ManagerOptions::every_steps)
      .row("every_seconds", &ManagerOptions::every_seconds)
      .row("save_on_sigterm", &ManagerOptions::save_on_sigterm)
      .row("save_on_signals", &ManagerOptions::save_on_signals)
      .row("resume", &ManagerOptions::resume)
      .row("overwrite", &ManagerOptions::overwrite)
      .row("read_only", &ManagerOptions::read_only)
      .row("background", &ManagerOptions::background)
      .row("reuse", &ManagerOptions::reuse)
      .row("deltas", &ManagerOptions::deltas)
      .row("node_directory", &ManagerOptions::node_directory)
      .row("copies", &ManagerOptions::copies)
      .row("persist_every", &ManagerOptions::persist_every)
      .row("optional", &ManagerOptions::optional)
      .row("overhead", &ManagerOptions::overhead);
  arguments.def(torch::init(manager_arguments))
      .def("name_transport", name_transport)
      .def("open", open_manager);
  library.class_<Loop>("_EpochLoop")
      .def(torch::init<Pointer<Core>, Count, std::string>(), "",
           {arg("manager"), arg("count"), arg("name")})
      .def("next",
           [](const Pointer<Loop>& self) {
             return in_turn(self->manager, [=] { return static_cast<int64_t>(self->loop.next()); });
           })
      .def("epoch", [](const Pointer<Loop>& self) { return self->loop.epoch(); })
      .def("leave", [](const Pointer<Loop>& self) {
        return in_turn(self->manager, [=] { self->loop.leave(); });
      });
}

}  // namespace torchcairn::ops
