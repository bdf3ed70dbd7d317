#include <c10/util/ScopeExit.h>
#include <torch/custom_class.h>

#include <mutex>

#include "adapters/script_values.h"
#include "base/language.h"
#include "public/restore_arguments.h"
#include "torchcairn/manager.h"
#include "training/settings.h"

namespace torchcairn::ops {
namespace {

using c10::IValue;
using ScriptMetrics = std::optional<c10::Dict<std::string, double>>;

// A module that holds a manager is also its state, so each call passes the state. The directory is
// opened by the first save or restore: until then nothing changes it.
class ScriptManager : public torch::CustomClassHolder {
 public:
  using Count = std::optional<int64_t>;
  using Flag = std::optional<bool>;
  using Signals = std::optional<std::vector<int64_t>>;
  // The constructor's arguments. Serialized models hold these, so they can only grow at the end,
  // and __setstate__ fills up the shorter tuples with None. It takes Any to make that possible.
  using Settings = std::tuple<std::string, Count, Count, Count, std::string,
                              std::optional<std::string>, Count, std::optional<double>, bool, bool,
                              bool, GroupName, Signals, Flag, Flag, std::optional<double>>;

  explicit ScriptManager(Settings settings) : settings_(std::move(settings)) {
    std::optional<std::string> mode;
    Signals signals;
    Flag reuse;
    Flag deltas;
    std::tie(directory_, options_.keep_last, options_.keep_period, options_.keep_best,
             options_.metric, mode, options_.every_steps, options_.every_seconds,
             options_.save_on_sigterm, options_.read_only, options_.background, group_, signals,
             reuse, deltas, options_.overhead) = settings_;
    if (signals) options_.save_on_signals.assign(signals->begin(), signals->end());
    options_.reuse = reuse.value_or(options_.reuse);
    options_.deltas = deltas.value_or(options_.deltas);
    options_.mode = metric_mode_named(mode);
    check_manager_options(options_);
  }

  const Settings& settings() const { return settings_; }

  template <auto kMethod, typename... Arguments>
  auto call(Arguments... arguments) {
    const std::scoped_lock lock(mutex_);
    if (manager_) return (*manager_.*kMethod)(arguments...);
    return (Manager(directory_, State(), reading()).*kMethod)(arguments...);
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    if (!manager_) manager_.emplace(directory_, State(), reading());
    const auto forget = c10::make_scope_exit([&] { manager_->set_state({}); });
    if (const IValue state = last_state_.lock(); !state.isNone())
      manager_->set_state(state_from_script(state));
    manager_->close();
  }

  std::tuple<Keys, Keys, Keys> status() { return shortfalls(call<&Manager::status>()); }

  bool save(int64_t step, const IValue& state, const ScriptMetrics& metrics, bool force) {
    return with_state(state, [&](Manager& manager) {
      return manager.save(step, to_map(metrics), {.force = force});
    });
  }

  bool save_recovery(int64_t epoch, int64_t batch, const IValue& state, bool force) {
    return with_state(state,
                      [&](Manager& manager) { return manager.save_recovery(epoch, batch, force); });
  }

  Count restore(const IValue& state, Count step, bool strict, const Selecting& select,
                const Renaming& rename, bool cast) {
    return with_state(state, [&](Manager& manager) {
      return manager.restore(step, restore_options(strict, select, rename, cast));
    });
  }

  std::optional<std::tuple<int64_t, int64_t>> recovery() {
    const std::optional<Recovery> point = call<&Manager::recovery>();
    if (!point) return std::nullopt;
    return std::tuple(point->epoch, point->batch);
  }

  std::optional<std::tuple<int64_t, double, double, int64_t, int64_t>> last_commit() {
    const std::optional<SaveCost> it = call<&Manager::last_commit>();
    if (!it) return std::nullopt;
    return {
        {it->step, it->stall_seconds, it->durable_seconds, it->bytes_written, it->bytes_shared}};
  }

 private:
  ManagerOptions reading() const {
    return {.metric = options_.metric, .mode = options_.mode, .read_only = true};
  }

  Manager& opened() {
    if (!manager_) {
      options_.save.group = group_named(group_);
      manager_.emplace(directory_, State(), options_);
    }
    return *manager_;
  }

  template <typename Work>
  std::invoke_result_t<Work, Manager&> with_state(const IValue& state, const Work& work) {
    const std::scoped_lock lock(mutex_);
    const InTorchScript language;
    Manager& manager = opened();
    // Keeping the state would make a cycle of a module and its manager.
    const auto forget = c10::make_scope_exit([&] { manager.set_state({}); });
    manager.set_state(state_from_script(state));
    last_state_ = c10::WeakIValue(state);
    return work(manager);
  }

  Settings settings_;
  std::string directory_;
  ManagerOptions options_;
  GroupName group_;
  std::mutex mutex_;
  std::optional<Manager> manager_;
  c10::WeakIValue last_state_;  // For the save of the last step, if it still exists then.
};

template <typename... Arguments>
auto manager_constructor(const std::tuple<Arguments...>* /*settings*/) {
  return torch::init([](Arguments... arguments) {
    return c10::make_intrusive<ScriptManager>(std::tuple(std::move(arguments)...));
  });
}

void define_manager_class(torch::Library& library) {
  using torch::arg;
  using Self = ScriptManager;
  const IValue none;
  const ManagerOptions defaults;
  library.class_<Self>("Manager")
      .def(manager_constructor(static_cast<Self::Settings*>(nullptr)), "",
           {arg("directory"), arg("keep_last") = none, arg("keep_period") = none,
            arg("keep_best") = none, arg("metric") = defaults.metric, arg("mode") = none,
            arg("every_steps") = none, arg("every_seconds") = none,
            arg("save_on_sigterm") = defaults.save_on_sigterm,
            arg("read_only") = defaults.read_only, arg("background") = defaults.background,
            arg("group") = none, arg("save_on_signals") = none, arg("reuse") = none,
            arg("deltas") = none, arg("overhead") = none})
      .def("save", &Self::save, "",
           {arg("step"), arg("state"), arg("metrics") = none, arg("force") = false})
      .def("save_recovery", &Self::save_recovery, "",
           {arg("epoch"), arg("batch"), arg("state"), arg("force") = true})
      .def("restore", &Self::restore, "",
           {arg("state"), arg("step") = none, arg("strict") = true, arg("select") = none,
            arg("rename") = none, arg("cast") = false})
      .def("status", &Self::status)
      .def("recovery", &Self::recovery)
      .def("last_commit", &Self::last_commit)
      .def("should_stop", &Self::call<&Manager::should_stop>)
      .def("steps", &Self::call<&Manager::steps>)
      .def("latest_step", &Self::call<&Manager::latest_step>)
      .def("best_step", &Self::call<&Manager::best_step>)
      .def("best_metric", &Self::call<&Manager::best_metric>)
      .def("last_finite_step", &Self::call<&Manager::last_finite_step>)
      .def("path", &Self::call<&Manager::path, int64_t>, "", {arg("step")})
      .def("wait", &Self::call<&Manager::wait>)
      .def("close", &Self::close)
      .def_pickle([](const c10::intrusive_ptr<Self>& self) { return self->settings(); },
                  [](const IValue& saved) {
                    std::vector<IValue> items = saved.toTupleRef().elements().vec();
                    items.resize(std::tuple_size_v<Self::Settings>);
                    const IValue settings = c10::ivalue::Tuple::create(std::move(items));
                    return c10::make_intrusive<Self>(settings.to<Self::Settings>());
                  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchcairn, library) { define_manager_class(library); }

}  // namespace torchcairn::ops
