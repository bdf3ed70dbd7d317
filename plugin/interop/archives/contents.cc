#include "interop/archives/contents.h"

#include "base/limits.h"
#include "base/text.h"
#include "interop/foreign_source.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn::archives {

Place Contents::enter(const Place& parent, std::string_view name) {
  if (parent.depth >= kMaxGraphDepth)
    throw UnsupportedError("it nests too deeply, or contains itself");
  if (++steps_ > kMaxVertices)
    throw UnsupportedError(formatted("it holds more than {} things", kMaxVertices));
  spend(parent.key.size() + name.size());
  return {join_keys(parent.key, name), parent.depth + 1};
}

void Contents::spend(size_t bytes) {
  bytes_ += bytes;
  if (bytes_ > kMaxKeyBytes)
    throw UnsupportedError(
        formatted("its keys and values take more than {}", size_text(kMaxKeyBytes)));
}

void Contents::spend_on_literal(size_t bytes) {
  const uint64_t room = stored_bytes_ - literal_bytes_;
  literal_bytes_ += std::min<uint64_t>(bytes, room);
  if (bytes > room) spend(bytes - room);
}

VertexId Contents::add_module(std::string type_name) {
  spend(type_name.size());
  return graph.add(
      {.kind = VertexKind::kModule, .value = Value::dict({}), .type_name = std::move(type_name)});
}

VertexId Contents::add_view(View view, const std::string& key) {
  if (!view.is_valid()) {
    throw CorruptionError(formatted("{} does not lie within the record {}", key_text(key),
                                    quote(view.record ? view.record->name : "data.pkl")));
  }
  if (!view.record || volume(view.shape) == 0) return add_whole(std::move(view));
  const auto [known, is_new] = known_.try_emplace(
      {id_of(*view.record), view.dtype, view.offset, view.shape, view.strides}, tiles.size());
  return is_new ? add_whole(std::move(view)) : graph.add_tensor_vertex(known->second);
}

VertexId Contents::add_scalar(DType dtype, std::string bytes) {
  return add_whole({.dtype = dtype, .literal = std::move(bytes)});
}

VertexId Contents::add_tiled(DType dtype, Shape shape, std::vector<Tile> own_tiles) {
  tiles.push_back(std::move(own_tiles));
  return graph.add_tensor_vertex(graph.add_tensor({dtype, dtype, std::move(shape)}));
}

VertexId Contents::add_stand_in(std::string reason) {
  spend(reason.size());
  return graph.add(stand_in(std::move(reason)));
}

VertexId Contents::add_unknown(std::string reason) {
  has_unknown_classes = true;
  return add_stand_in(std::move(reason));
}

VertexId Contents::add_whole(View view) {
  const VertexId vertex = add_tiled(view.dtype, view.shape, {});
  graph.tensors.back().order = memory_order(view.shape, view.strides);
  if (volume(view.shape) > 0) tiles.back().push_back({whole(view.shape), std::move(view)});
  return vertex;
}

}  // namespace torchcairn::archives
