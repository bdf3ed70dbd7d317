// The ops on whole scripted modules and containers, and the handle of a background save.
#include <torch/custom_class.h>

#include "adapters/script_values.h"
#include "base/text.h"
#include "public/restore_arguments.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn::ops {
namespace {

using c10::IValue;

struct ScriptSaveHandle : torch::CustomClassHolder {
  explicit ScriptSaveHandle(SaveHandle handle = {}) : handle(std::move(handle)) {}
  SaveHandle handle;
};

using HandlePointer = c10::intrusive_ptr<ScriptSaveHandle>;

void save_state(const std::string& path, const IValue& state, const GroupName& group) {
  save(path, state_from_script(state), {.group = group_named(group)});
}

HandlePointer save_state_async(const std::string& path, const IValue& state,
                               const GroupName& group) {
  return c10::make_intrusive<ScriptSaveHandle>(
      save_async(path, state_from_script(state), {.group = group_named(group)}));
}

std::tuple<Keys, Keys, Keys> restore_in_place(const std::string& path, const IValue& state,
                                              bool strict, const Selecting& select,
                                              const Renaming& rename, bool cast,
                                              const GroupName& group) {
  RestoreOptions options = restore_options(strict, select, rename, cast);
  options.group = group_named(group);
  return shortfalls(restore(path, state_from_script(state), std::move(options)));
}

IValue load_value(const std::string& path, const std::string& key) {
  const std::map<std::string, Value> values = inspect(path).values;
  const auto found = values.find(key);
  if (found != values.end()) return script_value(found->second);
  throw NotFoundError(
      formatted("{} has no value {}. Inspect it to see its keys", quote(path), quote(key)));
}

void verify_path(const std::string& path) { verify(path); }

void define_handle(torch::Library& library) {
  library.class_<ScriptSaveHandle>("SaveHandle")
      .def(torch::init<>())
      .def("wait", [](const HandlePointer& self) { self->handle.wait(); })
      .def("done", [](const HandlePointer& self) { return self->handle.done(); })
      // A copy has nothing to wait for, so it is made only once that is true.
      .def_pickle(
          [](const HandlePointer& self) {
            self->handle.wait();
            return true;
          },
          [](bool /*done*/) { return c10::make_intrusive<ScriptSaveHandle>(); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchcairn, library) {
  library.set_python_module("torchcairn._upstream.compiler");
  define_handle(library);

  define(library, "save(str path, Any state, str? group=None) -> ()", save_state);
  define(library,
         "save_async(str path, Any state, str? group=None) -> "
         "__torch__.torch.classes.torchcairn.SaveHandle",
         save_state_async);
  define(library,
         "restore(str path, Any state, bool strict=True, str[]? select=None, "
         "Dict(str, str)? rename=None, bool cast=False, str? group=None) -> "
         "(str[] missing, str[] unused, str[] mismatched)",
         restore_in_place);
  define(library, "load_value(str path, str key) -> Any", load_value);
  define(library, "verify(str path) -> ()", verify_path);
}

}  // namespace torchcairn::ops
