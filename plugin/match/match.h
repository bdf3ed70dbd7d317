// Pairs a saved graph with a live one, by key. Matching only decides: it changes no live object.
#pragma once

#include "graph/keys.h"
#include "graph/optimizers.h"
#include "torchcairn/status.h"

namespace torchcairn {

// Where a saved tensor goes.
enum class Destination : uint8_t {
  kInPlace = 0,  // Into the live tensor.
  kLike = 1,     // Into a new tensor with the live one's device, sharding and, by default, strides.
  kBeside = 2,   // Into a new, whole tensor on the live one's device.
  kNew = 3,      // Into a new, whole tensor on the default device.
};

struct TensorRead {
  TensorId saved = kNoId;
  TensorId live = kNoId;
  Destination destination = Destination::kInPlace;
  DType dtype = DType::kUInt8;  // Of the destination.
  bool in_saved_order = true;   // Whether a new tensor takes the saved memory order, if known.

  auto operator<=>(const TensorRead&) const = default;
};

// A result for the adapter to hand to a live vertex once the tensors are read. An optimizer gets a
// kMatchedType of {param_groups: [options, ...], state: {live position: slots}}, and whatever else
// was saved if it is a receiver. A tensor key in a result is [the live vertex or None, its
// fallback].
struct Delivery {
  VertexId live;
  VertexId result;
  std::string key;
};

struct Match {
  std::vector<TensorRead> reads;
  Graph results;  // The tensors are parallel to `reads`.
  // In the order to apply them: new memory for unallocated tensors, plain values, optimizers,
  // objects that run code (inner ones first), annexes, and last the generators, from which that
  // code may draw.
  std::vector<Delivery> deliveries;
  Status status;
  // Reads into new tensors that a module will copy into its live ones.
  std::vector<TensorRead> copied_in;
  std::vector<std::string> idle_exclusions;  // Naming neither a live key nor a saved one.
};

struct MatchOptions {
  Selection selection{};  // Of saved keys.
  Renames renames{};
  std::string within{};  // Considers only this live key and what is below it.
  bool cast = false;
  bool casts_floats = false;  // Between floating-point types, even without `cast`.
  // For a flat checkpoint, also tries each module's tensors by their names within the module.
  bool by_name = false;
  bool predates_annexes = false;  // The checkpoint is from release 0.1.0.
  int rank = 0;
  int world_size = 1;
  bool is_collective = false;    // Whether all ranks will compare their unused keys.
  std::set<TensorId> clashes{};  // Live tensors that cannot be filled where they lie.
  // Whether two saved tensors of one shape and dtype hold the same bytes.
  std::function<bool(TensorId, TensorId)> same_contents{};
};

// `live` has been through name_parameters(), which gave `parameters`.
Match match(const Graph& saved, const Graph& live, const OptimizerParameters& parameters,
            const MatchOptions& options);

// Sorts the lists, and makes `mismatched` the keys of `reasons`.
void tidy_status(Status& status);

}  // namespace torchcairn
