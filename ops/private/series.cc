#include "run/series.h"

#include "analysis/diff.h"
#include "base/log.h"
#include "base/text.h"
#include "format/exposure.h"
#include "interop/runs/other_files.h"
#include "private/options.h"
#include "private/saving.h"
#include "private/task.h"
#include "private/wire.h"
#include "save/single_file.h"

namespace torchcairn::ops {
namespace {

struct HeldSeries : torch::CustomClassHolder, Series {
  HeldSeries(const std::string& directory, Maybe<std::string> prefix, std::string suffix,
             std::string marker)
      : Series(Location::resolve(directory),
               Naming(std::move(prefix), std::move(suffix), std::move(marker))) {}
};
using SeriesSelf = const Pointer<HeldSeries>&;
using After = const Maybe<Pointer<Save>>&;

// Gives the handle of the work if it has to wait for a save, and else None.
Pointer<CallTask> now_or_after(After after, const std::function<void()>& work) {
  return task([=]() -> c10::IValue {
    if (after) return to_handle(BackgroundSave::after((*after)->running, work));
    work();
    return {};
  });
}

// In the background a failure is only logged, since nothing is lost by it.
Pointer<CallTask> remove_now_or_after(After after, const std::function<void()>& removal) {
  return now_or_after(after, [removal, is_late = after.has_value()] {
    try {
      removal();
    } catch (const CheckpointError& error) {
      if (!is_late) throw;
      log_warning(formatted("old checkpoints remain: {}", error.message()));
    }
  });
}

Pointer<CallTask> list_entries(SeriesSelf self) {
  return task([=] {
    Value::List rows;
    for (const Step& step : self->entries()) {
      rows.push_back(Value::list({Value::bytes(step.name),
                                  self->naming().is_by_time() ? Value() : step.position.step,
                                  standing_name(step.standing), step.summary.time}));
    }
    return to_wire(Value::list(std::move(rows)));
  });
}

Pointer<CallTask> latest_of_series(SeriesSelf self, const Pointer<RestoreArguments>& arguments) {
  return task([=] {
    const Maybe<std::string> path = self->latest(arguments->resolve().options);
    return to_wire(path ? Value::bytes(*path) : Value());
  });
}

Pointer<CallTask> prune_series(SeriesSelf self, const std::string& newest, const Strings& spare,
                               After after, Maybe<int64_t> keep) {
  if (keep.value_or(1) < 1)
    throw InvalidArgumentError(formatted("keep must be at least 1, not {}", keep.value_or(0)));
  return remove_now_or_after(after,
                             [=, series = Series(*self)] { series.prune(newest, keep, spare); });
}

Pointer<CallTask> remove_path(const std::string& path, After after, bool everything) {
  return remove_now_or_after(
      after, [=, location = Location::resolve(path)] { remove_named(location, everything); });
}

Pointer<CallTask> find_standing(const std::string& path, const std::string& marker) {
  return task(
      [=] { return std::string(standing_name(standing_of(Location::resolve(path), marker))); });
}

Pointer<CallTask> find_latest_number(const std::string& prefix) {
  return task([=] { return latest_number(prefix); });
}

Pointer<CallTask> expose_path(const std::string& path) {
  return task([=] { expose(Location::resolve(path)); });
}

Pointer<CallTask> show_files(const std::string& path, const Pointer<RestoreArguments>& arguments,
                             const std::string& folder, bool wants_data) {
  return task([=] {
    const RestoreOptions options = arguments->resolve().options;
    GroupOperation operation(options.group, "resume", options.timeout);
    return to_wire(value_of(show_library_files(
        Location::resolve(path), {folder, wants_data, hold_same_tensors}, std::move(operation))));
  });
}

Pointer<CallTask> save_file_again(const std::string& from, const std::string& to, After after) {
  return now_or_after(after, [original = Location::resolve(from), copy = Location::resolve(to)] {
    SingleFile(copy).copy_from(original);
  });
}

Pointer<CallTask> put_file(const std::string& from, const std::string& to) {
  return task([=] { replace_with_copy(Location::resolve(from), Location::resolve(to)); });
}

}  // namespace

void define_series(torch::Library& library) {
  using torch::arg;
  library.class_<HeldSeries>("_Series")
      .def(torch::init<std::string, Maybe<std::string>, std::string, std::string>(), "",
           {arg("directory"), arg("prefix"), arg("suffix"), arg("marker")})
      .def("entries", list_entries)
      .def("latest", latest_of_series)
      .def("prune", prune_series, "", {arg("newest"), arg("spare"), arg("after"), arg("keep")})
      .def_static("remove", remove_path)
      .def_static("standing", find_standing)
      .def_static("latest_number", find_latest_number)
      .def_static("show_files", show_files)
      .def_static("save_file_again", save_file_again)
      .def_static("put_file", put_file)
      .def_static("expose", expose_path);
}

}  // namespace torchcairn::ops
