#include "private/source.h"

#include "checkpoint/load.h"
#include "interop/pickle/chunked_source.h"
#include "manager/numbered.h"
#include "manager/warm_start.h"
#include "private/options.h"
#include "private/restoration.h"
#include "private/task.h"
#include "private/wire.h"
#include "storage/location.h"

namespace torchcairn::ops {
namespace {

using SourceSelf = const Pointer<PathSource>&;
using Live = const Pointer<StateDescription>&;
using Io = const Pointer<IoArguments>&;

// The format and the full path of what Python has to unpickle. Anything else is for the next call
// to open, or to fail on together with the other ranks.
c10::IValue find_pickle(const std::string& path) {
  try {
    const Format format = format_of(path);
    if (!needs_python(format)) return {};
    return std::tuple(std::string(format_name(format)),
                      to_wire(Value::bytes(Location::resolve(path).path())));
  } catch (const CheckpointError&) {
    return {};
  }
}

// A chunk is [whole, data, stored bytes, CRC], with its tensors as rows of the description.
Pointer<CallTask> take_unpickled(SourceSelf self, Live description, const std::string& path,
                                 const std::string& format, const std::vector<Ints>& chunks,
                                 const std::vector<Ints>& origins, const Strings& files,
                                 const Renaming& unreadable) {
  return task([=, live = description->state()] {
    LiveState& state = live->get();
    std::vector<Chunk> found;
    for (size_t i = 0; i < chunks.size(); ++i) {
      const auto tensor = [&](size_t column) {
        return state.graph.nodes.at(chunks[i].at(column)).tensor;
      };
      found.push_back({tensor(0), origins.at(i), tensor(1), tensor(2),
                       static_cast<uint32_t>(chunks[i].at(3)), files.at(i)});
    }
    self->unpickled = chunked_source(path, format_named(format).value(), std::move(state),
                                     std::move(found), to_map(unreadable));
  });
}

Pointer<CallTask> restore_source(SourceSelf self, Live description,
                                 const Pointer<RestoreArguments>& arguments) {
  return task([=, live = description->state()] {
    const RestoreRequest request = arguments->resolve();
    return to_restoration(restore_state(self->opener(), live->describer(), request), *live,
                          request);
  });
}

Pointer<CallTask> start_warm(SourceSelf self, Live description,
                             const Pointer<RestoreArguments>& arguments) {
  return task([=, live = description->state()] {
    RestoreRequest request = arguments->resolve();
    Restored restored = warm_start(self->latest_opener(), live->describer(), request);
    const RunProgress progress = read_progress(*restored.source);
    request.options.select.clear();  // It named the saved weights; all of the model is wanted.
    return c10::ivalue::Tuple::create(
        {to_restoration(std::move(restored), *live, std::move(request)), progress.epoch,
         progress.learning_rate, progress.best_metric});
  });
}

Pointer<CallTask> load_source(SourceSelf self, Io io, const Selecting& select,
                              const Maybe<std::string>& device, bool for_inference) {
  LoadOptions options{.select = to_selection(select), .io = io->options};
  assign_if_given(options.device, device);
  return task([=] {
    const ArrayFactory make_array = tensor_factory(options.device);
    const Loaded loaded = for_inference
                              ? load_inference_state(self->latest_opener(), options, make_array)
                              : load_state(self->opener(), options, make_array);
    c10::List<Maybe<at::Tensor>> tensors;
    for (const auto& array : loaded.arrays)
      tensors.push_back(array ? Maybe<at::Tensor>(tensor_of(*array)) : std::nullopt);
    return c10::ivalue::Tuple::create(to_columns(loaded.graph), tensors);
  });
}

Value dtype_value(DType dtype) { return Value(dtype_name(dtype)).with_type("torch.dtype"); }

// The fields of Python's CheckpointInfo, which is users' keys and values nearly throughout.
at::Tensor info_fields(const CheckpointInfo& info) {
  Value::Items tensors;
  for (const auto& [key, tensor] : info.tensors) {
    tensors.emplace_back(
        key,
        Value::list({dtype_value(tensor.dtype), Value::list_of(tensor.shape).with_type("tuple"),
                     dtype_value(tensor.stored_dtype),
                     tensor.layout.empty() ? Value() : tensor.layout, value_of(tensor.tied_to)}));
  }
  return to_wire(Value::dict(
      {{"tensors", Value::dict(std::move(tensors))},
       {"values", value_of(info.values)},
       {"assets", value_of(info.assets)},
       {"metadata", info.metadata},
       {"time", info.time},
       {"tensor_bytes", info.tensor_bytes},
       {"world_size", info.world_size},
       {"producer", info.producer},
       {"inference", value_of(info.inference)},
       {"step", value_of(info.step)},
       {"metrics", value_of(info.metrics)},
       {"recovery",
        info.recovery ? Value::tuple({info.recovery->epoch, info.recovery->batch}) : Value()},
       {"resumed_from", value_of(info.resumed_from)}}));
}

Pointer<CallTask> read_asset(SourceSelf self, const std::string& name) {
  return task([=] {
    Asset asset = load_asset(self->opener(), name);
    return std::tuple(to_wire(Value::bytes(std::move(asset.contents))), asset.is_json);
  });
}

Pointer<CallTask> find_latest(const std::string& prefix) {
  return task([=] {
    const Maybe<std::string> path = latest_numbered(prefix);
    return to_wire(path ? Value::bytes(*path) : Value());
  });
}

}  // namespace

void define_source(torch::Library& library) {
  using torch::arg;
  library.class_<PathSource>("_Source")
      .def(torch::init<std::string>())
      .def("find_pickle",
           [](SourceSelf self) { return task([=] { return find_pickle(self->path); }); })
      .def("take_unpickled", take_unpickled, "",
           {arg("description"), arg("path"), arg("format"), arg("chunks"), arg("origins"),
            arg("files"), arg("unreadable")})
      .def("restore", restore_source)
      .def("warm_start", start_warm)
      .def("load", load_source, "",
           {arg("io"), arg("select"), arg("device"), arg("for_inference") = false})
      .def("inspect",
           [](SourceSelf self) {
             return task([=] { return info_fields(inspect_checkpoint(self->opener())); });
           })
      .def("verify",
           [](SourceSelf self, Io io) {
             return task([=] { verify_checkpoint(self->opener(), io->options); });
           })
      .def("read_asset", read_asset, "", {arg("name")})
      .def_static("latest_numbered", find_latest);
}

}  // namespace torchcairn::ops
