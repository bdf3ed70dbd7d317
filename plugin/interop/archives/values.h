// Pickled tensors, plain values, modules and containers of them, as vertices.
#pragma once

#include <unordered_map>

#include "interop/archives/tensors.h"

namespace torchcairn::archives {

class ItemReader {
 public:
  // All three must outlive it.
  ItemReader(Contents& contents, Archive& archive, const Pickle& pickle)
      : contents_(contents), tensors_(contents, archive, pickle) {}

  // Anything else, at any depth, gets a stand-in.
  VertexId add(const Item& item, const Place& place);

 private:
  VertexId add_new(const Item& item, const Place& place);
  // The vertex comes before its children, which may lead back to it.
  VertexId add_container(const Item& item, Vertex vertex);
  VertexId add_sequence(const Item& item, const Place& place);
  VertexId add_mapping(const Item& item, const Place& place);
  VertexId add_namespace(const Item& item, const Place& place);
  void add_children(VertexId vertex, const std::vector<const Item*>& entries, const Place& place);
  void add_weights(VertexId vertex, const std::string& key, const Item& module, const Place& place);
  std::optional<Value> versions_in(const Item& metadata);

  Contents& contents_;
  TensorReader tensors_;
  std::unordered_map<const Item*, VertexId> shared_;
};

}  // namespace torchcairn::archives
