#include "private/options.h"

#include "adapters/tensors.h"
#include "base/text.h"
#include "format/assets.h"
#include "private/wire.h"

namespace torchcairn::ops {
namespace {

Pointer<SaveArguments> save_arguments(const Pointer<IoArguments>& io, GroupName group) {
  auto arguments = c10::make_intrusive<SaveArguments>();
  arguments->group = std::move(group);
  arguments->options.io = io->options;
  return arguments;
}

Pointer<RestoreArguments> restore_arguments(const Pointer<IoArguments>& io,
                                            const Pointer<KeyArguments>& keys, GroupName group,
                                            int64_t rank, int64_t world_size) {
  auto arguments = c10::make_intrusive<RestoreArguments>();
  arguments->group = std::move(group);
  arguments->request = {.options = {.io = io->metered()},
                        .rank = static_cast<int>(rank),
                        .world_size = static_cast<int>(world_size)};
  arguments->request.set_keys(KeyArguments::choice_of(keys));
  return arguments;
}

}  // namespace

SaveOptions SaveArguments::resolve() const {
  SaveOptions resolved = options;
  resolved.group = group_named(group);
  return resolved;
}

RestoreRequest RestoreArguments::resolve() const {
  RestoreRequest resolved = request;
  resolved.options.group = group_named(group);
  resolved.make_array = tensor_factory(request.options.device);
  return resolved;
}

DType to_dtype(std::string_view option, const std::string& name) {
  if (const Maybe<DType> dtype = dtype_named(name)) return *dtype;
  throw InvalidArgumentError(formatted("{}: {} is not a dtype", option, quote(name)));
}

size_t to_size(std::string_view option, int64_t number) {
  if (number < 0) throw InvalidArgumentError(formatted("{}: {} is out of range", option, number));
  return number;
}

void define_options(torch::Library& library) {
  using torch::arg;
  const c10::IValue none;
  auto io = library.class_<IoArguments>("_IoArguments");
  OptionTable(
      io, +[](IoArguments& it) -> auto& { return it.options; })
      .row("memory_budget", &IoOptions::memory_budget)
      .row("threads", &IoOptions::threads);
  io.def(torch::init<>()).def("progress", [](const Pointer<IoArguments>& self) {
    return self->meter->to_string();
  });

  auto save = library.class_<SaveArguments>("_SaveArguments");
  OptionTable(
      save, +[](SaveArguments& it) -> auto& { return it.options; })
      .row("timeout", &SaveOptions::timeout)
      .row("store_as", &SaveOptions::store_as)
      .row("inference", &SaveOptions::inference)
      .row("check_replicas", &SaveOptions::check_replicas)
      .row("overlap", &SaveOptions::overlap)
      .row("exclude", &SaveOptions::exclude)
      .row("safetensors", &SaveOptions::safetensors)
      .row("expose_assets", &SaveOptions::expose_assets)
      .row("take_over", &SaveOptions::take_over);
  save.def(torch::init(save_arguments))
      .def("set_metadata",
           [](const Pointer<SaveArguments>& self, const std::string& metadata) {
             self->options.metadata = from_wire(metadata);
           })
      .def("add_asset",
           [](const Pointer<SaveArguments>& self, const std::string& name, std::string contents,
              std::string path, bool is_json, bool is_handed_over, bool is_optional) {
             lay_over(self->options.assets, name,
                      {std::move(contents), std::move(path), is_json, is_handed_over, is_optional});
           },
           "",
           {arg("name"), arg("contents") = "", arg("path") = "", arg("is_json") = false,
            arg("is_handed_over") = false, arg("is_optional") = false})
      .def("reuse", [](const Pointer<SaveArguments>& self,
                       std::string previous) { self->previous = std::move(previous); })
      .def("set_wishes",
           [](const Pointer<SaveArguments>& self, std::string name, bool is_file, bool is_best,
              Maybe<int64_t> keep, Strings spare, Strings retired) {
             self->wishes = {.record = {.name = std::move(name), .is_file = is_file},
                             .is_best = is_best,
                             .housekeeping = {keep, std::move(spare), std::move(retired)}};
           },
           "",
           {arg("name") = "", arg("is_file") = false, arg("is_best") = false, arg("keep") = none,
            arg("spare") = Strings(), arg("retired") = Strings()});

  auto restore = library.class_<RestoreArguments>("_RestoreArguments");
  restore.def(torch::init(restore_arguments));
  OptionTable(
      restore, +[](RestoreArguments& it) -> auto& { return it.request.options; })
      .row("timeout", &RestoreOptions::timeout)
      .row("strict", &RestoreOptions::strict)
      .row("cast", &RestoreOptions::cast)
      .row("device", &RestoreOptions::device)
      .row("broadcast", &RestoreOptions::broadcast)
      .row("atomic", &RestoreOptions::atomic);
  OptionTable(
      restore, +[](RestoreArguments& it) -> auto& { return it.request; })
      .row("by_name", &RestoreRequest::by_name)
      .row("allows_unused", &RestoreRequest::allows_unused);
}

}  // namespace torchcairn::ops
