#include "private/source.h"

#include "base/limits.h"
#include "checkpoint/load.h"
#include "checkpoint/native_source.h"
#include "interop/pickle/chunked_source.h"
#include "private/options.h"
#include "private/restoration.h"
#include "private/task.h"
#include "private/wire.h"
#include "storage/location.h"
#include "training/warm_start.h"

namespace torchcairn::ops {
namespace {

using SourceSelf = const Pointer<PathSource>&;
using Live = const Pointer<StateDescription>&;
using Io = const Pointer<IoArguments>&;

Value path_value(const Location& file) { return Value::bytes(file.path()); }

// [format, files] for each thing that Python has to open. A failure is for the next call to meet
// again, together with the other ranks.
at::Tensor find_for_python(const PathSource& source) {
  Value::List units;
  try {
    const Location location = locate(source.address).location;
    for (const Part& part : parts_for_python(find_checkpoint(location, source.wanted))) {
      units.push_back(
          Value::list({format_name(part.format),
                       Value::list_of(part.files | std::views::transform(path_value))}));
    }
  } catch (const CheckpointError&) {
    units.clear();
  }
  return to_wire(Value::list(std::move(units)));
}

// Returns the path of the local copy of a file at a URL, once that has the stretch.
Pointer<CallTask> fetch(SourceSelf self, const std::string& url, int64_t offset, int64_t size) {
  return task([=] {
    std::shared_ptr<LocalCopy>& copy = self->copies[url];
    if (!copy) copy = std::make_shared<LocalCopy>(Location::resolve(url));
    copy->fetch(to_size("offset", offset), to_size("size", size));
    return to_wire(Value::bytes(copy->path()));
  });
}

// A chunk is [whole, data, stored bytes, CRC, offset], with its tensors as rows of the description.
// The offset is negative unless the stored bytes are mapped from the file or its copy.
Pointer<CallTask> take_unpickled(SourceSelf self, Live description, const std::string& path,
                                 const std::string& format, const std::vector<Ints>& chunks,
                                 const std::vector<Ints>& origins, const Strings& files,
                                 const Renaming& unreadable, bool has_stand_ins) {
  return task([=, live = description->state()] {
    Unpickled unpickled{std::move(live->get()), {}, to_map(unreadable), has_stand_ins};
    for (size_t i = 0; i < chunks.size(); ++i) {
      const auto tensor = [&](size_t column) {
        return unpickled.state.graph.nodes.at(chunks[i].at(column)).tensor;
      };
      Chunk& chunk =
          unpickled.chunks.emplace_back(tensor(0), origins.at(i), tensor(1), tensor(2),
                                        static_cast<uint32_t>(chunks[i].at(3)), files.at(i));
      const auto copy = self->copies.find(chunk.file);
      if (copy == self->copies.end() || chunks[i].at(4) < 0) continue;
      chunk.copy = copy->second;
      chunk.offset = chunks[i].at(4);
    }
    const Format known = format_named(format).value();
    const Location file = Location::resolve(path);
    const Location shown = known == Format::kDistributed ? file.parent().value_or(file) : file;
    self->in_python[path] = chunked_source(shown.path(), known, std::move(unpickled));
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

// Only follows the edges whose names start the key, which is quicker than a walk over all keys.
TensorId tensor_below(const Graph& graph, NodeId id, std::string_view key, size_t& steps_left) {
  for (const Edge& edge : graph.nodes[id].children) {
    if (edge.name.empty() || !is_under(key, edge.name) || steps_left == 0) continue;
    --steps_left;
    const TensorId found =
        key.size() == edge.name.size()
            ? graph.nodes[edge.child].tensor
            : tensor_below(graph, edge.child, relative_key(key, edge.name), steps_left);
    if (found != kNoId) return found;
  }
  return kNoId;
}

// Of a pinned source. An index of all keys pays only when many are asked for.
TensorId find_tensor(PathSource& source, const std::string& key) {
  constexpr size_t kMostSearches = 32;
  if (const auto known = source.tensors.find(key); known != source.tensors.end())
    return known->second;
  if (source.has_all_tensors) return kNoId;
  const Graph& graph = source.pinned->graph();
  size_t steps_left = kMaxGraphDepth;
  if (source.tensors.size() < kMostSearches) {
    const TensorId found = tensor_below(graph, kRoot, key, steps_left);
    if (found != kNoId) return source.tensors[key] = found;
  }
  for (const KeyEntry& entry : walk_keys(graph)) {
    if (const TensorId tensor = graph.nodes[entry.node].tensor; tensor != kNoId)
      source.tensors.emplace(entry.key, tensor);
  }
  source.has_all_tensors = true;
  return find_tensor(source, key);
}

Value dtype_value(DType dtype) { return Value(dtype_name(dtype)).with_type("torch.dtype"); }

// [dtype, shape], or None.
at::Tensor describe_tensor(SourceSelf self, const std::string& key) {
  const TensorId tensor = find_tensor(*self, key);
  if (tensor == kNoId) return to_wire({});
  const TensorSpec& spec = self->pinned->graph().tensors[tensor];
  return to_wire(Value::list({dtype_value(spec.dtype), Value::list_of(spec.shape)}));
}

// The keys of the tensors, which may be as another library writes them. There are none if a module
// was saved as such, and none after a failure.
at::Tensor flat_keys(const PathSource& source) {
  Value::List keys;
  try {
    const std::shared_ptr<Source> opened = source.open();
    const Graph& graph = opened->graph();
    const auto is_live_module = [](const Node& node) {
      return node.kind == NodeKind::kModule && !node.type_name.empty();
    };
    if (std::ranges::none_of(graph.nodes, is_live_module)) {
      for (const KeyEntry& entry : walk_keys(graph)) {
        if (graph.nodes[entry.node].tensor != kNoId) keys.emplace_back(entry.key);
      }
    }
  } catch (const CheckpointError&) {
    keys.clear();
  }
  return to_wire(Value::list(std::move(keys)));
}

// Boxes of a pinned source's tensor, one after another along the first axis.
Pointer<CallTask> read_boxes(SourceSelf self, Io io, const std::string& key,
                             const std::vector<Ints>& origins, const std::vector<Ints>& shapes,
                             const Ints& shape, const Maybe<std::string>& device) {
  return task([=] {
    ReadRequest request{find_tensor(*self, key), key};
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
    return to_restoration(restore_state(self->opener(), live->describer(), request), *live,
                          request);
  });
}

Pointer<CallTask> start_warm(SourceSelf self, Live description,
                             const Pointer<RestoreArguments>& arguments) {
  return task([=, live = description->state()] {
    RestoreRequest request = arguments->resolve();
    Restored restored = warm_start(self->opener(), live->describer(), request);
    const RunProgress progress = read_progress(*restored.source);
    request.options.select.clear();  // It named the saved weights; all of the model is wanted.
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
            ? load_inference_state(self->opener(), {.select = choice.select, .io = io->metered()},
                                   make_array)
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

std::shared_ptr<Source> PathSource::open() const {
  if (pinned) return pinned;
  const Location location = locate(address).location;
  return open_found(location, find_checkpoint(location, wanted), in_python);
}

void define_source(torch::Library& library) {
  using torch::arg;
  library.class_<PathSource>("_Source")
      .def(torch::init<std::string, std::string, Strings>())
      .def("find_for_python", on_source(find_for_python))
      .def("fetch", fetch)
      .def("take_unpickled", take_unpickled, "",
           {arg("description"), arg("path"), arg("format"), arg("chunks"), arg("origins"),
            arg("files"), arg("unreadable"), arg("has_stand_ins")})
      .def("pin", on_source(pin))
      .def("close_files", on_source(close_files))
      .def("describe_tensor", describe_tensor)
      .def("flat_keys", on_source(flat_keys))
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
