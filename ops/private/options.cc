#include "private/options.h"

#include "adapters/tensors.h"
#include "base/text.h"
#include "private/wire.h"

namespace torchcairn::ops {
namespace {

Pointer<IoArguments> io_arguments(Maybe<int64_t> memory_budget, Maybe<int64_t> threads) {
  auto io = c10::make_intrusive<IoArguments>();
  if (memory_budget) io->options.memory_budget = to_size("memory_budget", *memory_budget);
  if (threads) io->options.threads = to_size("threads", *threads);
  return io;
}

Pointer<SaveArguments> save_arguments(const Pointer<IoArguments>& io, GroupName group,
                                      Maybe<double> timeout,
                                      const Maybe<c10::Dict<std::string, std::string>>& store_as,
                                      Maybe<std::string> inference, Maybe<bool> check_replicas,
                                      Maybe<bool> overlap, Maybe<Strings> exclude,
                                      const Maybe<c10::Dict<std::string, std::string>>& safetensors,
                                      Maybe<bool> expose_assets, Maybe<Strings> take_over) {
  auto arguments = c10::make_intrusive<SaveArguments>();
  arguments->group = std::move(group);
  SaveOptions& options = arguments->options;
  options.io = io->options;
  options.inference = std::move(inference);
  for (const auto& [key, dtype] : to_map(store_as))
    options.store_as[key] = to_dtype("store_as", dtype);
  assign_if_given(options.timeout, timeout);
  assign_if_given(options.check_replicas, check_replicas);
  assign_if_given(options.overlap, overlap);
  options.safetensors = to_map(safetensors);
  assign_if_given(options.expose_assets, expose_assets);
  options.take_over = std::move(take_over);
  assign_if_given(options.exclude, exclude);
  return arguments;
}

Pointer<RestoreArguments> restore_arguments(const Pointer<IoArguments>& io,
                                            const Pointer<KeyArguments>& keys, GroupName group,
                                            int64_t rank, int64_t world_size, Maybe<double> timeout,
                                            Maybe<bool> strict, Maybe<bool> cast,
                                            const Maybe<std::string>& device, Maybe<bool> broadcast,
                                            bool by_name, Maybe<bool> atomic, bool allows_unused) {
  auto arguments = c10::make_intrusive<RestoreArguments>();
  arguments->group = std::move(group);
  arguments->request = {.options = {.io = io->metered()},
                        .rank = static_cast<int>(rank),
                        .world_size = static_cast<int>(world_size),
                        .by_name = by_name,
                        .allows_unused = allows_unused};
  RestoreOptions& options = arguments->request.options;
  assign_if_given(options.timeout, timeout);
  assign_if_given(options.strict, strict);
  assign_if_given(options.cast, cast);
  assign_if_given(options.device, device);
  assign_if_given(options.broadcast, broadcast);
  assign_if_given(options.atomic, atomic);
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
  library.class_<IoArguments>("_IoArguments")
      .def(torch::init(io_arguments), "", {arg("memory_budget") = none, arg("threads") = none})
      .def("progress", [](const Pointer<IoArguments>& self) { return self->meter->to_string(); });
  library.class_<SaveArguments>("_SaveArguments")
      .def(torch::init(save_arguments), "",
           {arg("io"), arg("group") = none, arg("timeout") = none, arg("store_as") = none,
            arg("inference") = none, arg("check_replicas") = none, arg("overlap") = none,
            arg("exclude") = none, arg("safetensors") = none, arg("expose_assets") = none,
            arg("take_over") = none})
      .def("set_metadata",
           [](const Pointer<SaveArguments>& self, const std::string& metadata) {
             self->options.metadata = from_wire(metadata);
           })
      .def("add_asset",
           [](const Pointer<SaveArguments>& self, const std::string& name, std::string contents,
              std::string path, bool is_json, bool is_handed_over) {
             self->options.assets[name] = {std::move(contents), std::move(path), is_json,
                                           is_handed_over};
           },
           "",
           {arg("name"), arg("contents") = "", arg("path") = "", arg("is_json") = false,
            arg("is_handed_over") = false})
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
  library.class_<RestoreArguments>("_RestoreArguments")
      .def(torch::init(restore_arguments), "",
           {arg("io"), arg("key_arguments"), arg("group"), arg("rank"), arg("world_size"),
            arg("timeout") = none, arg("strict") = none, arg("cast") = none, arg("device") = none,
            arg("broadcast") = none, arg("by_name") = false, arg("atomic") = none,
            arg("allows_unused") = false});
}

}  // namespace torchcairn::ops
