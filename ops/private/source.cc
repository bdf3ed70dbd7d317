#include "private/source.h"

#include "interop/assembly.h"
#include "interop/loaded_source.h"
#include "private/options.h"
#include "private/restoration.h"
#include "private/task.h"
#include "private/wire.h"
#include "restore/load.h"
#include "restore/native_source.h"
#include "storage/location.h"
#include "training/warm_start.h"

namespace torchcairn::ops {
namespace {

using SourceSelf = const Pointer<PathSource>&;
using Live = const Pointer<StateDescription>&;
using Io = const Pointer<IoArguments>&;

// The local torch.save files of which torch.load might read more. A failure is for the next call
// to meet again, together with the other ranks.
Pointer<CallTask> open_ahead(SourceSelf self, const Strings& as_saved) {
  return task([=] {
    self->opening.as_saved = as_saved;
    try {
      open_saved_files(find_checkpoint(locate(self->address).location, self->wanted),
                       self->opening);
    } catch (const CheckpointError&) {
      self->opening.saved_files.clear();
    }
    Value::List paths;
    for (const auto& [path, file] : self->opening.saved_files) {
      if (file->has_unknown_classes() && path.starts_with('/')) paths.push_back(Value::bytes(path));
    }
    return to_wire(Value::list(std::move(paths)));
  });
}

// Takes what torch.load has made of one of those, which checks no tensor.
Pointer<CallTask> take_loaded(SourceSelf self, Live description, const std::string& path) {
  return task([=, live = description->state()] {
    std::shared_ptr<Source>& file = self->opening.saved_files.at(path);
    file->verify({});
    file = loaded_source(path, std::move(live->get()), self->opening.as_saved);
  });
}

NativeSource* as_native(const PathSource& source) {
  return dynamic_cast<NativeSource*>(source.pinned.get());
}

// Returns [the path, the keys that have stand-ins, whether it can be inspected after close()].
at::Tensor pin(PathSource& source) {
  source.address = {locate(source.address).location.path()};
  source.pinned = source.open();
  source.pinned->hold();
  source.pinned->graph();
  return to_wire(Value::list({Value::bytes(source.address.path),
                              value_of(source.pinned->stand_ins()), as_native(source) != nullptr}));
}

at::Tensor close_files(const PathSource& source) {
  if (NativeSource* native = as_native(source)) native->close_files();
  return to_wire({});
}

Value value_of_dtype(DType dtype) { return Value(dtype_name(dtype)).with_type("torch.dtype"); }

// [dtype, shape], or None.
at::Tensor describe_tensor(SourceSelf self, const std::string& key) {
  const TensorId tensor = self->tensors.find(self->pinned->graph(), key);
  if (tensor == kNoId) return to_wire({});
  const TensorSpec& spec = self->pinned->graph().tensors[tensor];
  return to_wire(Value::list({value_of_dtype(spec.dtype), Value::list_of(spec.shape)}));
}

// [the tensors' shapes by their keys, the key of the weights]. Those may be as another library
// writes them. There are none if a module was saved as such, unless `even_of_modules`. A failure is
// for the next call to meet again.
at::Tensor flat_shapes(const PathSource& source, bool even_of_modules) {
  Value::Items keys;
  std::string weights;
  try {
    const std::shared_ptr<Source> opened = source.open();
    const Graph& graph = opened->graph();
    const auto is_live_module = [](const Vertex& vertex) {
      return vertex.kind == VertexKind::kModule && !vertex.type_name.empty();
    };
    if (even_of_modules || std::ranges::none_of(graph.vertices, is_live_module)) {
      for (const KeyEntry& entry : walk_keys(graph)) {
        if (const TensorId tensor = graph.vertices[entry.vertex].tensor; tensor != kNoId)
          keys.emplace_back(entry.key, Value::list_of(graph.tensors[tensor].shape));
      }
    }
    weights = weights_key(*opened, {});
  } catch (const CheckpointError&) {
    weights.clear();
  }
  return to_wire(Value::list({Value::dict(std::move(keys)), weights}));
}

// Boxes of a pinned source's tensor, one after another along the first axis.
Pointer<CallTask> read_boxes(SourceSelf self, Io io, const std::string& key,
                             const std::vector<Ints>& origins, const std::vector<Ints>& shapes,
                             const Ints& shape, const Maybe<std::string>& device) {
  return task([=] {
    ReadRequest request{self->tensors.find(self->pinned->graph(), key), key};
    if (request.tensor == kNoId) throw NotFoundError("there is no tensor " + key_text(key));
    Shape place(shape.size());
    for (size_t i = 0; i < origins.size(); ++i) {
      request.blocks.push_back({{origins[i], shapes.at(i)}, place});
      if (!place.empty()) place[0] += shapes[i].at(0);
    }
    return tensor_of(*load_blocks(*self->open(), std::move(request), shape, io->metered(),
                                  tensor_factory(device.value_or("cpu"))));
  });
}

Pointer<CallTask> restore_source(SourceSelf self, Live description,
                                 const Pointer<RestoreArguments>& arguments) {
  return task([=, live = description->state()] {
    const RestoreRequest request = arguments->resolve();
    const auto open = [&] { return self->open(use_of_restore(live->get())); };
    return to_restoration(restore_state(open, live->describer(), request), *live, request);
  });
}

Pointer<CallTask> start_warm(SourceSelf self, Live description,
                             const Pointer<RestoreArguments>& arguments) {
  return task([=, live = description->state()] {
    RestoreRequest request = arguments->resolve();
    Restored restored = warm_start(self->opener(Use::kWeights), live->describer(), request);
    const RunProgress progress = read_progress(*restored.source);
    return c10::ivalue::Tuple::create(
        {to_restoration(std::move(restored), *live, std::move(request)), progress.epoch,
         progress.learning_rate, progress.best_metric});
  });
}

Pointer<CallTask> load_source(SourceSelf self, Io io, const Pointer<KeyArguments>& keys,
                              const Maybe<std::string>& device, bool for_inference) {
  return task([=] {
    const KeyChoice choice = KeyArguments::choice_of(keys);
    const ArrayFactory make_array = tensor_factory(device.value_or("cpu"));
    const Loaded loaded =
        for_inference
            ? load_inference_state(self->opener(Use::kWeights),
                                   {.select = choice.select, .io = io->metered()}, make_array)
            : load_state(self->opener(), choice, io->metered(), make_array);
    c10::List<Maybe<at::Tensor>> tensors;
    for (const auto& array : loaded.arrays)
      tensors.push_back(array ? Maybe<at::Tensor>(tensor_of(*array)) : std::nullopt);
    return c10::ivalue::Tuple::create(to_columns(loaded.graph), tensors);
  });
}

// The fields of Python's CheckpointInfo, which is users' keys and values nearly throughout.
at::Tensor info_fields(const CheckpointInfo& info) {
  Value::Items tensors;
  for (const auto& [key, tensor] : info.tensors) {
    tensors.emplace_back(
        key,
        Value::list({value_of_dtype(tensor.dtype), Value::list_of(tensor.shape).with_type("tuple"),
                     value_of_dtype(tensor.stored_dtype),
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
       {"resumed_from", value_of(info.resumed_from)},
       {"trimmed", Value::list_of(info.trimmed)}}));
}

Pointer<CallTask> read_asset(SourceSelf self, const std::string& name) {
  return task([=] {
    Asset asset = load_asset(self->opener(), name);
    return std::tuple(to_wire(Value::bytes(std::move(asset.contents))), asset.is_json);
  });
}

// [path, step] for each checkpoint that the two lists name.
Pointer<CallTask> pair_with_steps(const Strings& paths, const Strings& steps) {
  return task([=] {
    Value::List pairs;
    for (const Address& address : addresses_of(paths, steps))
      pairs.push_back(Value::list({Value::bytes(address.path), address.step}));
    return to_wire(Value::list(std::move(pairs)));
  });
}

// Each lambda type that is registered costs seconds to compile, so these methods share one.
auto on_source(std::function<at::Tensor(PathSource&)> work) {
  return [work = std::move(work)](SourceSelf self) { return task([=] { return work(*self); }); };
}

}  // namespace

std::shared_ptr<Source> PathSource::open(Use use) const {
  if (pinned) return pinned;
  const auto source = open_address({address.path, address.step, use}, wanted, opening);
  return cutouts.is_none() ? source : assembled_source(source, cutouts);
}

void define_source(torch::Library& library) {
  using torch::arg;
  library.class_<PathSource>("_Source")
      .def(torch::init<std::string, std::string, Strings, Maybe<int64_t>>())
      .def("open_ahead", open_ahead)
      .def("take_loaded", take_loaded)
      .def("pin", on_source(pin))
      .def("close_files", on_source(close_files))
      .def("describe_tensor", describe_tensor)
      .def("flat_shapes",
           [](SourceSelf self, bool even_of_modules) {
             return task([=] { return flat_shapes(*self, even_of_modules); });
           })
      .def("assemble",
           [](SourceSelf self, const std::string& cutouts) { self->cutouts = from_wire(cutouts); })
      .def("read_boxes", read_boxes, "",
           {arg("io"), arg("key"), arg("origins"), arg("shapes"), arg("shape"), arg("device")})
      .def("restore", restore_source)
      .def("warm_start", start_warm)
      .def("load", load_source, "",
           {arg("io"), arg("key_arguments"), arg("device"), arg("for_inference") = false})
      .def("inspect", on_source([](const PathSource& source) {
             return info_fields(inspect_checkpoint(source.opener()));
           }))
      .def("verify",
           [](SourceSelf self, Io io) {
             return task([=] { verify_checkpoint(self->opener(), io->metered()); });
           })
      .def("read_asset", read_asset, "", {arg("name")})
      .def_static("addresses", pair_with_steps);
}

}  // namespace torchcairn::ops
