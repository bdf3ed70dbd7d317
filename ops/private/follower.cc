#include "adapters/follower.h"

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "adapters/restoration.h"
#include "base/text.h"
#include "private/options.h"
#include "private/restoration.h"
#include "private/source.h"
#include "private/task.h"
#include "private/wire.h"
#include "serving/follower_core.h"
#include "serving/served_step.h"

namespace torchcairn::ops {
namespace {

// Python's own loader neither shows a package's constants nor folds them on demand.
struct Package : torch::CustomClassHolder {
  Package(const std::string& path, size_t runners)
      : loader(path, "model", /*run_single_threaded=*/false, runners), state(loader) {}

  torch::inductor::AOTIModelPackageLoader loader;
  State state;
};
using PackageSelf = const Pointer<Package>&;

Pointer<CallTask> open_package(const std::string& path, int64_t runners) {
  if (runners < 1) throw InvalidArgumentError(formatted("runners: {} is out of range", runners));
  return task([=] {
    if (!Location::resolve(path).stat()) throw NotFoundError(quote(path) + " does not exist");
    try {
      return c10::make_intrusive<Package>(path, runners);
    } catch (const CheckpointError&) {
      throw;
    } catch (const std::exception& error) {
      throw InvalidArgumentError(formatted("cannot load {} as a package of AOTInductor: {}",
                                           quote(path), first_line(error.what())));
    }
  });
}

struct FollowedRun : torch::CustomClassHolder, FollowerCore {
  using FollowerCore::FollowerCore;
};
using FollowerSelf = const Pointer<FollowedRun>&;

struct LeasedStep : torch::CustomClassHolder, ServedStep {
  explicit LeasedStep(const ServedStep& step) : ServedStep(step) {}
};
using StepSelf = const Pointer<LeasedStep>&;
using Model = const Pointer<StateDescription>&;

Pointer<CallTask> open_run(const std::string& run, const Pointer<RestoreArguments>& arguments,
                           const std::string& step, Maybe<double> poll_seconds, bool eval) {
  return task([=] {
    const RestoreOptions given = arguments->resolve().options;
    FollowOptions options{step,
                          poll_seconds,
                          {},
                          given.exclude,
                          given.rename,
                          given.cast,
                          device_named(given.device).str(),
                          given.io,
                          eval};
    options.group = given.group;
    options.timeout = given.timeout;
    if (!given.select.empty()) options.select = given.select[0];
    return c10::make_intrusive<FollowedRun>(run, std::move(options));
  });
}

Pointer<CallTask> read_next_step(FollowerSelf self, Model description,
                                 const Maybe<Pointer<PathSource>>& source,
                                 const Pointer<KeyArguments>& names) {
  return task([=, live = description->state()] {
    RestoreRequest request{self->restore_options(), tensor_factory(self->options().device)};
    KeyChoice keys = KeyArguments::choice_of(names);
    request.options.rename.merge(keys.rename);
    std::ranges::copy(keys.exclude, std::back_inserter(request.options.exclude));
    Restored restored =
        self->read(live->describer(), request, source ? (*source)->opener() : SourceOpener());
    return to_restoration(std::move(restored), *live, request);
  });
}

// Each lambda type that is registered costs seconds to compile, so these methods share one.
auto on_follower(std::function<c10::IValue(FollowerCore&)> work) {
  return [work = std::move(work)](FollowerSelf self) { return task([=] { return work(*self); }); };
}

}  // namespace

void define_follower(torch::Library& library) {
  library.class_<Package>("_Package")
      .def_static("open_package", open_package)
      .def("call_spec", [](PackageSelf self) { return self->loader.get_call_spec(); })
      .def("run", [](PackageSelf self, std::vector<at::Tensor> inputs) {
        return self->loader.boxed_run(std::move(inputs));
      });
  library.class_<LeasedStep>("_ServedStep")
      .def("fields",
           [](StepSelf self) {
             return to_wire(Value::list({Value::bytes(self->path()), self->metadata(),
                                         value_of(self->metrics()), value_of(self->assets())}));
           })
      .def("read_asset",
           [](StepSelf self, const std::string& name) {
             return task([=] {
               Asset asset = self->contents().asset(name);
               return std::tuple(to_wire(Value::bytes(std::move(asset.contents))), asset.is_json);
             });
           },
           "", {torch::arg("name")});
  library.class_<FollowedRun>("_Follower")
      .def_static("open_run", open_run)
      .def("prepare_copies",
           [](FollowerSelf self, Model one, Model other) {
             prepare_copies(*self, one->state()->get(), other->state()->get());
           })
      .def("acquire",
           [](FollowerSelf self) {
             const auto [copy, step] = self->acquire();
             return std::tuple(static_cast<int64_t>(copy), step,
                               c10::make_intrusive<LeasedStep>(self->step_in(copy)));
           })
      .def("last_error",
           [](FollowerSelf self) {
             const auto error = self->choice().last_error();
             return error ? Maybe<std::string>(error->what()) : std::nullopt;
           })
      .def("report_callback_failure",
           [](FollowerSelf self, const std::string& error) {
             self->report_callback_failure(to_exception(error));
           })
      .def("release", [](FollowerSelf self, int64_t copy) { self->switchboard().release(copy); })
      .def("step", [](FollowerSelf self) { return self->switchboard().step(); })
      .def("waits_on",
           [](FollowerSelf self, int64_t step, double seconds_left) {
             return task([=] { return self->waits_on(step, seconds_left); });
           })
      .def("refresh_reads",
           [](FollowerSelf self, bool names_step) { return self->refresh_reads(names_step); })
      .def("begin",
           [](FollowerSelf self, int64_t trigger, Maybe<int64_t> step) {
             return task([=] { self->choice().begin(static_cast<Trigger>(trigger), step); });
           })
      .def("look", on_follower([](FollowerCore& it) { return it.choice().look(), 0; }))
      .def("agree", on_follower([](FollowerCore& it) { return static_cast<int64_t>(it.agree()); }))
      .def("switch_if_read", on_follower([](FollowerCore& it) { return it.switch_if_read(); }))
      .def("close", on_follower([](FollowerCore& it) { return it.choice().close(), 0; }))
      .def("next",
           [](FollowerSelf self) { return task([=] { return Maybe<int64_t>(self->next()); }); })
      .def("next_path", [](FollowerSelf self) { return to_wire(Value::bytes(self->next_path())); })
      .def("read", read_next_step)
      .def("fill",
           [](FollowerSelf self, PackageSelf package) {
             return task([=] { fill_from_run(*self, package->state); });
           })
      .def("finish", [](FollowerSelf self, const Maybe<std::string>& error) {
        return task([=] { self->finish(error ? to_exception(*error) : nullptr); });
      });
}

}  // namespace torchcairn::ops
