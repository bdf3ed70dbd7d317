// Graphs as they cross the boundary: in columns, with one row for each vertex.
//
// Most vertices are ordinary tensors, and those have no row. A reference from 0 up is a row, and a
// negative one is ~n for the nth tensor. The labels of a graph are what its user chose: a plain
// list of the rows' type names, one of their values, and one of the names of their children.
#pragma once

#include "live/live_state.h"
#include "private/classes.h"

namespace torchcairn::ops {

template <typename Traits>
struct TraitBit {
  const char* name;
  bool Traits::* member;
};

// Each crosses as the bit of its position here.
constexpr auto kVertexTraits = std::to_array<TraitBit<VertexTraits>>({
    {"Trait.RESIZABLE", &VertexTraits::resizable},
    {"Trait.ATTACHABLE", &VertexTraits::attachable},
    {"Trait.INDEPENDENT", &VertexTraits::independent},
    {"Trait.IDENTITY", &VertexTraits::identity},
    {"Trait.OPTIONAL", &VertexTraits::optional},
    {"Trait.OPEN", &VertexTraits::open},
});
constexpr auto kTensorTraits = std::to_array<TraitBit<TensorTraits>>({
    {"TensorTrait.BUFFER", &TensorTraits::buffer},
    {"TensorTrait.PARAMETER", &TensorTraits::parameter},
    {"TensorTrait.STEADY", &TensorTraits::steady},
    {"TensorTrait.FROZEN", &TensorTraits::frozen},
    {"TensorTrait.UNSHAPED", &TensorTraits::unshaped},
});

template <typename Traits, size_t kCount>
Traits to_traits(uint32_t bits, const std::array<TraitBit<Traits>, kCount>& known) {
  Traits traits;
  for (size_t bit = 0; bit < kCount; ++bit) traits.*known[bit].member = (bits >> bit & 1U) != 0;
  return traits;
}

// A row for a dict of dicts that all have the same names, which are its value. Its children are
// their tensors, one dict after another. A restore leaves such a dict alone if it can fill them
// all.
constexpr std::string_view kTableType = "torchcairn.table";

// The 32-bit integers in a string. TorchScript would convert a list one item at a time.
std::vector<int32_t> unpacked(std::string_view numbers);

// Python's state on its way down, but for its tensors and its plain values.
class Rows {
 public:
  // `heads` has five numbers for each row: its VertexKind, Role, OnResize, traits and number of
  // children. A row that is a tensor has that as its only child. Among the values in `labels`, the
  // plain ones are None.
  Rows(std::string_view heads, std::string_view children, std::string labels);

  // Replaces each tensor's position by the id that `id_of` gives it, which may be kNoId.
  void resolve_tensors(const std::function<TensorId(size_t position)>& id_of);
  std::string hash() const;
  // The rows' numbers become vertex ids. `values` are the plain ones. Returns the vertices of
  // tensors without an id, which are refused, each with its position.
  std::map<VertexId, size_t> add_vertices(Graph& graph, Value::List values) const;

 private:
  struct Head {
    int32_t kind;
    int32_t role;
    int32_t on_resize;
    int32_t traits;
    int32_t child_count;
  };

  std::vector<Head> heads_;
  std::vector<int32_t> children_;
  std::vector<TensorId> ids_;  // By position.
  std::string labels_;
};

// A graph on its way up, as the tuple (forms, children, labels, a reference to each of `wanted`).
c10::IValue to_columns(const Graph& graph, const std::vector<VertexId>& wanted = {kRoot});

}  // namespace torchcairn::ops
