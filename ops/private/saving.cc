#include "private/saving.h"

#include "adapters/lent_memory.h"
#include "private/description.h"
#include "private/options.h"
#include "private/task.h"
#include "save/save.h"
#include "save/single_file.h"

namespace torchcairn::ops {
namespace {

SaveRequest request_for(const std::string& path, DescribedState& live,
                        const SaveArguments& arguments) {
  SaveRequest request{path, [&live] { return live.take_for_save(); }, arguments.resolve()};
  request.reuse = arguments.previous.has_value();
  if (!arguments.previous.value_or("").empty())
    request.previous = Location::resolve(*arguments.previous);
  if (arguments.wishes.record.is_file)
    request.target = std::make_shared<SingleFile>(Location::resolve(path));
  return request;
}

Pointer<CallTask> now(const Pointer<StateDescription>& description, const std::string& path,
                      const Pointer<SaveArguments>& arguments) {
  return task([=, live = description->state()] { save_now(request_for(path, *live, *arguments)); });
}

Pointer<CallTask> in_background(const Pointer<StateDescription>& description,
                                const std::string& path, const Pointer<SaveArguments>& arguments) {
  return task([=, live = description->state()] {
    return to_handle(save_in_background(request_for(path, *live, *arguments)));
  });
}

}  // namespace

c10::IValue to_handle(std::shared_ptr<BackgroundSave> save) {
  return save ? c10::IValue(c10::make_intrusive<Save>(std::move(save))) : c10::IValue();
}

void define_saving(torch::Library& library) {
  using Self = const Pointer<Save>&;
  library.class_<Save>("_Save")
      .def_static("now", now)
      .def_static("in_background", in_background)
      .def("done", [](Self self) { return self->running->wait_for(0); })
      .def("wait", [](Self self) { return task([self] { self->running->wait(); }); })
      .def("succeeds", [](Self self) { return task([self] { return self->running->succeeds(); }); })
      .def("wait_for_snapshot",
           [](Self self) { return task([self] { self->running->wait_for_snapshot(); }); })
      .def_static("end_finished_loans", end_finished_loans);
}

}  // namespace torchcairn::ops
