// The ops on lists of tensors: whole ones, shards of a layout, and slices.
#include <ATen/ops/empty_like.h>

#include "adapters/tensors.h"
#include "base/text.h"
#include "interop/open.h"
#include "layout/box.h"
#include "public/library.h"
#include "restore/load.h"
#include "save/save.h"

namespace torchcairn::ops {
namespace {

using Tensors = std::vector<at::Tensor>;
using Shapes = std::vector<Shape>;
using Layouts = std::vector<std::string>;
// The part of its whole that the tensor at a position is. Null if it is the whole.
using ShardingAt = std::function<std::shared_ptr<const Sharding>(size_t)>;

void check_length(const Keys& keys, size_t length, std::string_view what) {
  if (keys.size() == length) return;
  throw InvalidArgumentError(
      formatted("there are {} keys but {} {}. Give one for each key", keys.size(), length, what));
}

// Tensors with their keys. It refers to an op's arguments.
struct NamedTensors {
  const Keys& keys;
  const Tensors& tensors;
  ShardingAt sharding_at{};
  std::function<void()> check{};

  LiveState describe() const {
    check_length(keys, tensors.size(), "tensors");
    if (check) check();
    LiveState state;
    state.graph.add({.kind = VertexKind::kDict, .type_name = std::string(kFlatType)});
    TensorAdder adder(state);
    for (size_t i = 0; i < keys.size(); ++i) {
      try {
        const TensorId id = adder.add(tensors[i], {}, sharding_at ? sharding_at(i) : nullptr);
        if (tensors[i].is_meta())
          throw UnsupportedError("it is on the meta device, which holds no data");
        state.graph.link(kRoot, keys[i], state.graph.add_tensor_vertex(id));
      } catch (const CheckpointError& error) {
        with_key(error, keys[i]);
      }
    }
    state.finish();
    return state;
  }

  void save(const std::string& path, const GroupName& group) const {
    save_now({path, [this] { return describe(); }, {.group = group_named(group)}});
  }

  void restore(const SourceOpener& open, bool cast, const GroupName& group) const {
    LiveState state;
    restore_state(open, [&]() -> const LiveState& { return state = describe(); },
                  {.options = {.cast = cast, .group = group_named(group)},
                   .review = [](Match& match) { match.status.unused.clear(); }});
  }
};

NamedTensors shards(const Keys& keys, const Tensors& tensors, const Shapes& shapes,
                    const Layouts& layouts, int64_t rank) {
  return {keys, tensors,
          [&, rank](size_t i) -> std::shared_ptr<const Sharding> {
            if (layouts[i].empty()) {
              if (tensors[i].sizes() == shapes[i]) return nullptr;
              throw InvalidArgumentError(
                  formatted("without a layout it must be the whole {}, but it is {}",
                            shape_text(shapes[i]), shape_text(tensors[i].sizes().vec())));
            }
            const Layout layout = Layout::parse(layouts[i]);
            return std::make_shared<Sharding>(
                Sharding::of(layout, shapes[i], layout.mesh().coordinate(rank)));
          },
          [&] {
            check_length(keys, shapes.size(), "shapes");
            check_length(keys, layouts.size(), "layouts");
          }};
}

NamedTensors slices(const Keys& keys, const Tensors& tensors, const Shapes& shapes,
                    const Shapes& origins) {
  return {
      keys, tensors,
      [&](size_t i) {
        const Shape local = tensors[i].sizes().vec();
        return std::make_shared<Sharding>(Sharding::of({{origins[i], local}}, shapes[i], local));
      },
      [&] {
        check_length(keys, shapes.size(), "shapes");
        check_length(keys, origins.size(), "origins");
      }};
}

void save_tensors(const std::string& path, const Keys& keys, const Tensors& tensors,
                  const GroupName& group) {
  NamedTensors{keys, tensors}.save(path, group);
}

void restore_tensors(const std::string& path, const Keys& keys, const Tensors& tensors, bool cast,
                     const GroupName& group) {
  NamedTensors{keys, tensors}.restore(opener_for(path), cast, group);
}

void save_shards(const std::string& path, const Keys& keys, const Tensors& tensors,
                 const Shapes& shapes, const Layouts& layouts, int64_t rank,
                 const GroupName& group) {
  shards(keys, tensors, shapes, layouts, rank).save(path, group);
}

void restore_shards(const std::string& path, const Keys& keys, const Tensors& tensors,
                    const Shapes& shapes, const Layouts& layouts, int64_t rank, bool cast,
                    const GroupName& group) {
  shards(keys, tensors, shapes, layouts, rank).restore(opener_for(path), cast, group);
}

void save_slices(const std::string& path, const Keys& keys, const Tensors& tensors,
                 const Shapes& shapes, const Shapes& origins, const GroupName& group) {
  slices(keys, tensors, shapes, origins).save(path, group);
}

void restore_slices(const std::string& path, const Keys& keys, const Tensors& tensors,
                    const Shapes& shapes, const Shapes& origins, bool cast,
                    const GroupName& group) {
  slices(keys, tensors, shapes, origins).restore(opener_for(path), cast, group);
}

Tensors load_tensors(const std::string& path, const Keys& keys, std::optional<c10::Device> device) {
  Tensors tensors;
  for (const auto& array :
       load_arrays(opener_for(path), keys, {}, tensor_factory(device.value_or(at::kCPU).str()))) {
    tensors.push_back(tensor_of(*array));
  }
  return tensors;
}

at::Tensor load_shard(const std::string& path, const std::string& key, const std::string& layout,
                      int64_t rank, std::optional<c10::Device> device) {
  return tensor_of(*load_array_shard(opener_for(path), key, Layout::parse(layout), rank,
                                     tensor_factory(device.value_or(at::kCPU).str())));
}

Keys saved_tensor_keys(const std::string& path) {
  Keys keys;
  for (const auto& [key, tensor] : inspect_checkpoint(opener_for(path)).tensors)
    keys.push_back(key);
  return keys;
}

// The functional twins of the restores, which a compiled graph calls before copying the results.
Tensors blanks_like(const Tensors& tensors) {
  Tensors blanks;
  for (const at::Tensor& tensor : tensors) blanks.push_back(at::empty_like(tensor));
  return blanks;
}

template <auto kRestore, typename... Rest>
Tensors restored(const std::string& path, const Keys& keys, const Tensors& models, Rest... rest) {
  const Tensors tensors = blanks_like(models);
  kRestore(path, keys, tensors, rest...);
  return tensors;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchcairn, library) {
  library.set_python_module("torchcairn._upstream.compiler");

  define(library, "save_tensors(str path, str[] keys, Tensor[] tensors, str? group=None) -> ()",
         save_tensors);
  define(library, "load_tensors(str path, str[] keys, Device? device=None) -> Tensor[]",
         load_tensors);
  define(library,
         "restore_tensors(str path, str[] keys, Tensor[] tensors, bool cast=False, "
         "str? group=None) -> ()",
         restore_tensors);
  define(library, "tensor_keys(str path) -> str[]", saved_tensor_keys);

  define(library,
         "save_shards(str path, str[] keys, Tensor[] tensors, int[][] shapes, str[] layouts, "
         "int rank, str? group=None) -> ()",
         save_shards);
  define(library,
         "restore_shards(str path, str[] keys, Tensor[] tensors, int[][] shapes, str[] layouts, "
         "int rank, bool cast=False, str? group=None) -> ()",
         restore_shards);
  define(library,
         "load_shard(str path, str key, str layout, int rank, Device? device=None) -> Tensor",
         load_shard);
  define(library,
         "save_slices(str path, str[] keys, Tensor[] tensors, int[][] shapes, int[][] origins, "
         "str? group=None) -> ()",
         save_slices);
  define(library,
         "restore_slices(str path, str[] keys, Tensor[] tensors, int[][] shapes, int[][] origins, "
         "bool cast=False, str? group=None) -> ()",
         restore_slices);

  define(library,
         "_restored_tensors(str path, str[] keys, Tensor[] tensors, bool cast=False, "
         "str? group=None) -> Tensor[]",
         restored<restore_tensors, bool, const GroupName&>);
  define(library,
         "_restored_shards(str path, str[] keys, Tensor[] tensors, int[][] shapes, str[] layouts, "
         "int rank, bool cast=False, str? group=None) -> Tensor[]",
         restored<restore_shards, const Shapes&, const Layouts&, int64_t, bool, const GroupName&>);
  define(library,
         "_restored_slices(str path, str[] keys, Tensor[] tensors, int[][] shapes, "
         "int[][] origins, bool cast=False, str? group=None) -> Tensor[]",
         restored<restore_slices, const Shapes&, const Shapes&, bool, const GroupName&>);
}

}  // namespace torchcairn::ops
