#pragma once

#include "engine/array.h"
#include "graph/optimizers.h"
#include "layout/sharding.h"

namespace torchcairn {

struct LiveTensor {
  std::shared_ptr<Array> array;
  std::shared_ptr<const Sharding> sharding{};  // Null if the array is the whole tensor.

  std::vector<Block> blocks() const;
};

// A file that a library would write of the state. Its tensors are the graph's, and are stored once.
struct LibraryFile {
  std::string name;
  std::string
      pickle;  // Of a torch.save file, whose storages the tensors are. Else it is safetensors.
  std::vector<std::pair<std::string, TensorId>> tensors{};
};

struct LiveState;

// What an adapter may give in place of a graph's vertices, which a save needs only for a new plan.
struct Sketch {
  std::string hash;    // Of all that the vertices depend on, but for the next.
  Value::List values;  // The plain values, in the order of their vertices.
  std::function<void(LiveState&)> add_vertices;
};

// A program's state as an adapter describes it. It keeps the tensors alive.
struct LiveState {
  Graph graph;
  std::vector<LiveTensor> tensors;  // Parallel to graph.tensors.
  OptimizerParameters parameters;
  std::vector<std::string> excluded{};  // By a function of the user's, which the adapter has asked.
  std::vector<LibraryFile> files{};     // Only rank 0's count.
  std::optional<Sketch> sketch{};       // With one, there are no vertices or parameters yet.

  // Throws InvalidArgumentError, naming no key, if the array is not the sharding's local shape.
  TensorId add_tensor(LiveTensor tensor, TensorTraits traits = {});

  // Call once, when the description is complete.
  void finish() { parameters = name_parameters(graph); }
  // Turns the sketch, if there is one, into vertices. The tensors stay where they are.
  void draw_sketch();
};

// The one block of an array that is a whole tensor, or none if it is empty.
std::vector<Block> whole_blocks(const Shape& shape);

}  // namespace torchcairn
