#include "checkpoint/outline.h"

#include "base/limits.h"
#include "format/codec.h"
#include "format/hash.h"
#include "format/little_endian.h"

namespace torchcairn {
namespace {

// Whatever has a length is written with it, so that no two outlines give the same bytes.
class OutlineHasher {
 public:
  void add_numbers(auto... numbers) {
    if (bytes_.size() > 64 * kKiB) bytes_.assign(hash_of(bytes_), 0);
    const std::array all = {static_cast<int64_t>(numbers)...};
    append_fixed(bytes_, all);
  }
  void add_text(std::string_view text) {
    add_numbers(text.size());
    bytes_ += text;
  }
  void add_shape(const Shape& shape) {
    add_text({reinterpret_cast<const char*>(shape.data()), shape.size() * sizeof(int64_t)});
  }
  std::string finish() const { return hash_of(bytes_); }

 private:
  std::string bytes_;
};

void add_node(const Node& node, OutlineHasher& hasher) {
  const bool has_value = !is_plain_value(node) && node.value != Value();
  hasher.add_numbers(node.kind, node.tensor, node.traits.generator, node.traits.independent,
                     has_value, node.children.size());
  hasher.add_text(node.type_name);
  if (has_value) hasher.add_text(encode(node.value));
  for (const Edge& edge : node.children) {
    hasher.add_numbers(edge.child, edge.is_integer);
    hasher.add_text(edge.name);
  }
}

void add_tensor(const TensorSpec& spec, const Sharding* sharding, OutlineHasher& hasher) {
  hasher.add_numbers(spec.dtype, spec.stored_dtype, spec.traits.buffer, spec.traits.steady,
                     spec.traits.too_large,
                     sharding == nullptr ? -1 : std::ssize(sharding->blocks));
  hasher.add_shape(spec.shape);
  hasher.add_text(spec.layout);
  hasher.add_text(spec.order);
  if (sharding == nullptr) return;
  for (const Block& block : sharding->blocks) {
    hasher.add_shape(block.box.origin);
    hasher.add_shape(block.box.shape);
  }
}

}  // namespace

bool is_plain_value(const Node& node) {
  return node.kind == NodeKind::kValue && node.type_name != kParameterListType;
}

std::string outline_of(const LiveState& state, const SaveOptions& options, int world_size) {
  OutlineHasher hasher;
  hasher.add_numbers(world_size, options.overlap, options.inference.has_value(),
                     options.store_as.size(), options.safetensors.size(), state.graph.nodes.size());
  hasher.add_text(options.inference.value_or(""));
  for (const auto& [key, dtype] : options.store_as) {
    hasher.add_text(key);
    hasher.add_numbers(dtype);
  }
  for (const auto& [name, key] : options.safetensors) {
    hasher.add_text(name);
    hasher.add_text(key);
  }
  for (const LibraryFile& file : state.files) {
    hasher.add_text(file.name);
    hasher.add_numbers(file.pickle.empty(), file.tensors.size());
    for (const auto& [name, tensor] : file.tensors) {
      hasher.add_text(name);
      hasher.add_numbers(tensor);
    }
  }
  for (const Node& node : state.graph.nodes) add_node(node, hasher);
  for (TensorId id = 0; id < state.tensors.size(); ++id)
    add_tensor(state.graph.tensors[id], state.tensors[id].sharding.get(), hasher);
  return hasher.finish();
}

}  // namespace torchcairn
