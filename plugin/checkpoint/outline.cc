#include "checkpoint/outline.h"

#include "base/limits.h"
#include "format/codec.h"
#include "format/hash.h"

namespace torchcairn {
namespace {

// Whatever has a length is written with it, so that no two outlines give the same words.
class OutlineHasher {
 public:
  void add_numbers(auto... numbers) {
    if (words_.size() > 8 * kKiB) {
      const std::string so_far = finish();
      words_.clear();
      add_text(so_far);
    }
    (words_.push_back(static_cast<int64_t>(numbers)), ...);
  }
  void add_text(std::string_view text) {
    const size_t first = words_.size() + 1;
    words_.push_back(std::ssize(text));
    words_.resize(first + (text.size() + sizeof(int64_t) - 1) / sizeof(int64_t));
    std::ranges::copy(text, reinterpret_cast<char*>(words_.data() + first));
  }
  void add_shape(const Shape& shape) {
    add_numbers(shape.size());
    for (const int64_t size : shape) words_.push_back(size);
  }
  std::string finish() const {
    return hash_of({reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)});
  }

 private:
  std::vector<int64_t> words_;
};

void add_node(const Node& node, OutlineHasher& hasher) {
  const bool has_value = !is_plain_value(node) && node.value != Value();
  hasher.add_numbers(node.kind, node.tensor, node.has_role(Role::kGenerator),
                     node.traits.independent, has_value, node.children.size());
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

Value::List plain_values_of(const LiveState& state) {
  if (state.sketch) return state.sketch->values;
  Value::List values;
  for (const Node& node : state.graph.nodes) {
    if (is_plain_value(node)) values.push_back(node.value);
  }
  return values;
}

std::string outline_of(const LiveState& state, const SaveRequest& request, int world_size) {
  const SaveOptions& options = request.options;
  OutlineHasher hasher;
  hasher.add_numbers(world_size, request.checks_exclusions, options.overlap,
                     options.inference.has_value(), options.store_as.size(),
                     options.safetensors.size(), options.exclude.size(), state.files.size(),
                     state.graph.nodes.size());
  hasher.add_text(state.sketch ? state.sketch->hash : "");
  for (const std::string& prefix : options.exclude) hasher.add_text(prefix);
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
