#include "fuzz/harness.h"

#include <filesystem>

#include "base/limits.h"
#include "base/text.h"
#include "core/fragile_file_system.h"
#include "core/host_arrays.h"
#include "interop/open.h"
#include "restore/load.h"
#include "storage/location.h"
#include "training/warm_start.h"

namespace torchcairn::fuzz {
namespace {

constexpr std::string_view kMarker = "\xF0|#|";
const IoOptions kSmall{.memory_budget = kMiB, .threads = 1};

std::shared_ptr<Array> new_small_array(DType dtype, const Shape& shape, Destination destination,
                                       const Array* model, const MemoryOrder& /*order*/ = {}) {
  if (volume(shape) > 100'000) throw CheckpointError("out of memory");
  return test::new_host_array(dtype, shape, destination, model);
}

// A program's state that has the saved structure, and of each tensor the second half of the last
// axis.
LiveState sharded_twin(const Graph& saved) {
  LiveState live;
  live.graph.vertices = saved.vertices;
  for (const TensorSpec& spec : saved.tensors) {
    const Placement placement =
        spec.shape.empty() ? Placement::replicate() : Placement::shard(std::ssize(spec.shape) - 1);
    const auto sharding = std::make_shared<Sharding>(
        Sharding::of({Mesh({"x"}, {2}), {placement}}, spec.shape, Shape{1}));
    live.add_tensor({new_small_array(spec.dtype, sharding->local_shape, {}, nullptr), sharding});
  }
  return live;
}

// A model with an optimizer, under the keys that the samples use.
LiveState training_state() {
  LiveState live;
  Graph& graph = live.graph;
  const auto add = [&](VertexId parent, const auto& name, Vertex vertex) {
    const VertexId child = graph.add(std::move(vertex));
    graph.link(parent, name, child);
    return child;
  };
  graph.add({.kind = VertexKind::kDict});
  const VertexId model = add(kRoot, "model", {.kind = VertexKind::kModule});
  const VertexId optimizer = add(kRoot, "optimizer", {.kind = VertexKind::kOptimizer});
  add(optimizer, "state", {.kind = VertexKind::kDict});
  const VertexId groups = add(optimizer, "param_groups", {.kind = VertexKind::kList});
  const VertexId group = add(groups, size_t{0}, {.kind = VertexKind::kDict});
  add(group, "lr", {.value = 0.1});
  const VertexId parameters = add(group, "params", {.kind = VertexKind::kList});
  for (const auto& [name, shape] : {std::pair("weight", Shape{4, 3}), {"bias", {4}}}) {
    const TensorId tensor = live.add_tensor({new_small_array(DType::kFloat32, shape, {}, nullptr)});
    graph.link(parameters, size_t{tensor},
               add(model, name, {.kind = VertexKind::kTensor, .tensor = tensor}));
  }
  live.finish();
  return live;
}

void restore_into(const LiveState& live, const SourceOpener& open) {
  restore_state(open, [&]() -> const LiveState& { return live; },
                {.options = {.strict = false, .io = kSmall}, .make_array = new_small_array})
      .status.to_string();
}

}  // namespace

std::vector<std::string> split_parts(std::string_view input, size_t fewest) {
  std::vector<std::string> parts;
  for (size_t at = 0; at != std::string_view::npos;) {
    at = input.find(kMarker);
    parts.emplace_back(input.substr(0, at));
    input.remove_prefix(std::min(input.size(), parts.back().size() + kMarker.size()));
  }
  parts.resize(std::max(parts.size(), fewest));
  return parts;
}

std::string join_parts(const std::vector<std::string>& parts) { return join(parts, kMarker); }

Files sample(const std::string& directory) {
  const std::filesystem::path root = SAMPLES "/" + directory;
  Files files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    if (entry.is_directory()) continue;
    files[entry.path().lexically_relative(root)] =
        read_range(*Location::resolve(entry.path()).open(), 0, kMiB);
  }
  return files;
}

void with_directory(const Files& files, const std::function<void(const std::string&)>& work) {
  const auto disk = test::FragileFileSystem::mount("fuzz");
  const Location directory = Location::resolve("fuzz://disk/1");
  for (const auto& [name, contents] : files) {
    make_directories((directory / name).parent().value_or(directory));
    write_file(directory / name, contents);
  }
  work(directory.path());
}

bool succeeds(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const CheckpointError&) {
    return false;
  }
}

bool read_in_all_ways(const std::string& path) {
  std::shared_ptr<Source> source;
  if (!succeeds([&] { (source = open_source(path))->graph(); })) return false;
  const SourceOpener open = [&] { return source; };
  const Graph& graph = source->graph();
  static const LiveState training = training_state();

  succeeds([&] { inspect_checkpoint(open).metadata.to_string(); });
  succeeds([&] { read_progress(*source); });
  succeeds([&] { load_state(open, {}, kSmall, new_small_array); });
  succeeds([&] { load_inference_state(open, {.io = kSmall}, new_small_array); });
  succeeds([&] { restore_into(sharded_twin(graph), open); });
  succeeds([&] { restore_into(training, open); });
  if (const std::vector<Edge>& top = graph.vertices[kRoot].children; !top.empty())
    succeeds([&] { load_state(open, {.select = {top.back().name}}, kSmall, new_small_array); });
  return succeeds([&] { source->verify(kSmall); });
}

}  // namespace torchcairn::fuzz
