// The object graph: a flat list of vertices with named edges, so shared objects and cycles need no
// special care. The same type describes what a checkpoint holds and what a program holds.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "layout/memory_order.h"
#include "torchcairn/dtype.h"
#include "torchcairn/layout.h"
#include "torchcairn/value.h"

namespace torchcairn {

using VertexId = uint32_t;
using TensorId = uint32_t;
constexpr uint32_t kNoId = std::numeric_limits<uint32_t>::max();
constexpr VertexId kRoot = 0;

// The numbers are stored.
enum class VertexKind : uint8_t {
  kValue = 0,
  kTensor = 1,
  kDict = 2,
  kList = 3,
  kTuple = 4,
  kModule = 5,     // The vertex's value maps submodule paths to their versions.
  kOptimizer = 6,  // See graph/optimizers.h.
  kRecord = 7,     // A dataclass, named tuple or Namespace.
  kPerRank = 8,    // One child for each rank. Its value is the number of ranks.
  kComposite = 9,  // A tensor that is stored as its parts. Its value is a dict that outlines it.
  kObject = 10,    // Named children that make an object only with the kind in `type_name`.
};

// Type names that torchcairn acts on. Others only describe.
constexpr std::string_view kFlatType = "torchcairn.flat";
constexpr std::string_view kSaveCounterType = "torchcairn.save_counter";
constexpr std::string_view kParameterListType = "torchcairn.parameters";
constexpr std::string_view kAveragedModelType = "torch.optim.swa_utils.AveragedModel";
// With its class, the type name of what an object has given as its state.
constexpr std::string_view kStateOfType = "state of ";
// What an object keeps outside its state dict. As a kDict, readers may do without it.
constexpr std::string_view kAnnexType = "torchcairn.annex";
// The annex of this name holds values that must be the same now for its parent to be restored. Each
// is named for what it counts, and the live one's type name says what to do if it differs.
constexpr std::string_view kConditionsName = "_conditions";
// Per-rank state: the shards of a composite tensor, and a value or a generator that turned out to
// differ.
constexpr std::string_view kShardsType = "torchcairn.shards";
constexpr std::string_view kVaryingType = "torchcairn.varying";
constexpr std::string_view kGeneratorsType = "torchcairn.generators";
// In results: the live object at this key, which is restored by itself or is not selected. In the
// second case its value is the live vertex.
constexpr std::string_view kKeptType = "torchcairn.kept";
// In results: an optimizer's state by live positions, or the attributes that a record lacks.
constexpr std::string_view kMatchedType = "torchcairn.matched";

// A tensor that stands for a long list of numbers, or for lists of such lists.
constexpr std::string_view kNumbersType = "torchcairn.numbers";

// How a live vertex takes what was saved. The last three are the receivers: each is handed all that
// was saved under its key, as new objects. A tensor is filled only if it has the first.
enum class Role : uint8_t {
  kInPlace,    // A tensor is filled, a value is assigned, and a container passes each item on.
  kFixed,      // Nothing can be assigned in its place, though a container passes each item on.
  kImmutable,  // A container that can only be replaced whole.
  kVariable,   // The saved state replaces the object.
  kLoader,     // The saved state goes to code of the user's.
  kGenerator,  // A random generator. It comes last, since that code may draw from it.
};

// What per-rank state gets on another number of ranks.
enum class OnResize : uint8_t { kMismatch, kNothing, kRankModuloSaved };

// How a live vertex takes part in a restore. None of this is stored.
struct VertexTraits {
  Role role = Role::kInPlace;
  OnResize on_resize = OnResize::kMismatch;
  bool resizable = false;    // A tensor of a receiver's that is filled if the saved one fits.
  bool attachable = false;   // Children added later can still get their saved values.
  bool independent = false;  // A receiver's child that is matched by itself.
  bool identity = false;     // Restored in place even inside a receiver, which gets it back.
  bool optional = false;     // Left as it is, and not missed, if it was not saved.
  bool open = false;  // A record that takes further attributes. Its value names those that it has.
  bool makes_objects = false;  // A receiver that can make a saved object, so it needs its annexes.
};

struct Edge {
  std::string name;
  VertexId child = kNoId;
  bool is_integer = false;  // The name is an integer, in decimal.
};

struct Vertex {
  VertexKind kind = VertexKind::kValue;
  std::vector<Edge> children{};
  Value value{};
  TensorId tensor = kNoId;  // Tied tensors are several vertices with one id.
  VertexId origin = kNoId;  // In results: the saved vertex that it is a copy of.
  std::string type_name{};
  VertexTraits traits{};

  bool is_leaf() const { return kind == VertexKind::kValue || kind == VertexKind::kTensor; }
  bool is_sequence() const { return kind == VertexKind::kList || kind == VertexKind::kTuple; }
  bool is_mapping() const { return !is_leaf() && !is_sequence() && kind != VertexKind::kPerRank; }
  bool has_role(Role role) const { return traits.role == role; }
  bool is_receiver() const { return traits.role >= Role::kVariable; }
  bool is_save_counter() const { return type_name == kSaveCounterType; }
  bool is_annex() const { return type_name == kAnnexType; }
  bool is_optional_annex() const { return is_annex() && kind == VertexKind::kDict; }
  // Whether the child is one of a record's further attributes.
  bool has_as_extra(const Edge& edge) const;
  // kNoId if there is none.
  VertexId child(std::string_view name) const;
};

// Facts about a live tensor. None of this is stored.
struct TensorTraits {
  bool buffer = false;       // May differ between replicas; the lowest rank's counts.
  bool parameter = false;    // Trained, or a module's parameter. A save looks for NaN in it.
  bool steady = false;       // Changes only in an optimizer step.
  bool frozen = false;       // Probably the same in the next save.
  bool unallocated = false;  // On the meta device, or lazy.
  bool unshaped = false;     // Lazy: takes the saved shape.
  bool overlapping = false;  // Elements share memory, as after expand().
  bool too_large = false;    // For the dtype that store_as names.
  bool aliased = false;      // The memory is something else's too, and is not to be filled.
  bool lent = false;         // The memory is the program's own, and may be gone after this call.
};

struct TensorSpec {
  DType dtype = DType::kUInt8;
  DType stored_dtype = DType::kUInt8;  // Narrower than `dtype` if saved at lower precision.
  Shape shape{};                       // Of the whole tensor.
  std::string layout{};                // Layout::to_string(), or empty.
  TensorTraits traits{};
  MemoryOrder order{};
  bool differed = false;  // Between the ranks that saved it, though it was not per-rank.

  uint64_t stored_bytes() const;
  // "float32[4, 6]".
  std::string to_string() const;
};

struct Graph {
  std::vector<Vertex> vertices;
  std::vector<TensorSpec> tensors;

  VertexId add(Vertex vertex);
  VertexId add_value(Value value) { return add({.value = std::move(value)}); }
  VertexId add_tensor_vertex(TensorId tensor) {
    return add({.kind = VertexKind::kTensor, .tensor = tensor});
  }
  TensorId add_tensor(TensorSpec spec);
  void link(VertexId parent, std::string name, VertexId child);
  void link(VertexId parent, size_t index, VertexId child);

  // "a float32[4, 6] tensor", "the value 3", "a list".
  std::string describe(VertexId id) const;
};

std::string_view kind_name(VertexKind kind);

}  // namespace torchcairn
