// Graphs as they cross the boundary: in columns, with one row for each node.
//
// Most nodes are plain tensors, and those have no row. A reference from 0 up is a row, and a
// negative one is ~n for the nth tensor. The labels of a graph are what its user chose: a plain
// list of the rows' type names, one of their values, and one of the names of their children.
#pragma once

#include "adapters/tensors.h"
#include "private/key_arguments.h"

namespace torchcairn::ops {

template <typename Traits>
struct TraitBit {
  const char* name;
  bool Traits::* member;
};

// Each crosses as the bit of its position here.
constexpr auto kNodeTraits = std::to_array<TraitBit<NodeTraits>>({
    {"Trait.RECEIVER", &NodeTraits::receiver},
    {"Trait.RESIZABLE", &NodeTraits::resizable},
    {"Trait.RUNS_CODE", &NodeTraits::runs_code},
    {"Trait.GENERATOR", &NodeTraits::generator},
    {"Trait.FIXED", &NodeTraits::fixed},
    {"Trait.IMMUTABLE", &NodeTraits::immutable},
    {"Trait.ATTACHABLE", &NodeTraits::attachable},
    {"Trait.KEEP_ON_RESIZE", &NodeTraits::keep_on_resize},
    {"Trait.WRAP_ON_RESIZE", &NodeTraits::wrap_on_resize},
    {"Trait.INDEPENDENT", &NodeTraits::independent},
    {"Trait.IDENTITY", &NodeTraits::identity},
    {"Trait.OPTIONAL", &NodeTraits::optional},
    {"Trait.OPEN", &NodeTraits::open},
});
constexpr auto kTensorTraits = std::to_array<TraitBit<TensorTraits>>({
    {"TensorTrait.BUFFER", &TensorTraits::buffer},
    {"TensorTrait.PARAMETER", &TensorTraits::parameter},
    {"TensorTrait.STEADY", &TensorTraits::steady},
    {"TensorTrait.FROZEN", &TensorTraits::frozen},
    {"TensorTrait.UNSHAPED", &TensorTraits::unshaped},
});

// A row for a dict of dicts that all have the same names, which are its value. Its children are
// their tensors, one dict after another. A restore leaves such a dict alone if it can fill them
// all.
constexpr std::string_view kTableType = "torchcairn.table";

// What a task keeps of a description.
struct DescribedState {
  LiveState live;
  Ints positions;  // For each of its tensors, which of those given it is. Of tied ones, the first.
  std::exception_ptr failure;

  // Throws the failure.
  LiveState& get();
  // For restore_state() and the like. It must not outlive this.
  std::function<const LiveState&()> describer() {
    return [this]() -> const LiveState& { return get(); };
  }
};

// Python's state on its way down. Fill it on the thread that computes with the tensors.
class StateDescription : public torch::CustomClassHolder {
 public:
  // Each returns the number of a way to hold a part of a tensor. A placement is an axis and a split
  // factor, or empty for a replica.
  int64_t add_layout(const Strings& names, const Ints& sizes, const Ints& ranks,
                     const std::vector<Ints>& placements, const Maybe<Ints>& coordinate,
                     bool is_literal);
  int64_t add_boxes(const std::vector<Ints>& origins, const std::vector<Ints>& shapes);
  // With this one, the tensor itself only has the dtype and device of these.
  int64_t add_parts(const std::vector<Ints>& origins, const std::vector<at::Tensor>& parts);

  // The tensors. Those at `shards` are parts of wholes. For each, `wholes` has the number of its
  // pair of `shapes` and `partitions`, of which a model has few.
  void set_tensors(std::vector<at::Tensor> tensors, Ints traits, const Ints& shards,
                   const Ints& wholes, std::vector<Ints> shapes, const Ints& partitions);
  // Tensors such as DTensors, each with the position of a tensor that it holds. A change to one
  // counts as a change to the other.
  void set_owners(const std::vector<at::Tensor>& owners, const Ints& positions);
  // For a save: a file that a library would write. Tensors that the state lacks join it as an
  // annex.
  void add_file(std::string name, std::string pickle, const Strings& names,
                std::vector<at::Tensor> tensors);
  // Last, the rows, whose numbers become node ids. One that is a tensor has it as its only child.
  // Throws for what is refused, unless all its keys are under `exclude`. Without that, exclude()
  // has to follow.
  void set_rows(const Ints& forms, const Ints& traits, const std::vector<Ints>& children,
                const std::string& labels, const Maybe<Strings>& exclude);
  // Gives a row a long list of doubles as its value, for a save.
  void set_doubles(int64_t row, const at::Tensor& doubles);
  // Asks the function in `keys` about the graph. Throws as set_rows() does, and with `cuts` has a
  // save take out what the function excludes.
  void exclude(const KeyChoice& keys, bool cuts);
  // Before the rows: what is refused stays in the graph, and is not thrown.
  void keep_refusals() { keeps_refusals_ = true; }
  // Before the rows: no tensor will be copied.
  void only_look() { will_copy_ = false; }
  // Instead of all that: the text of the error that describing has met with.
  void fail(const std::string& error);

  const std::shared_ptr<DescribedState>& state() const { return state_; }
  // Lets go of the tensors. PyTorch gives a meta tensor memory only while C++ does not hold it.
  void release();

 private:
  using Partition = std::function<Sharding(const Shape& whole, const at::Tensor& local)>;
  struct Shard {
    Shape whole;
    int64_t partition = 0;
    std::map<Shape, std::shared_ptr<const Sharding>> by_local_shape{};
  };

  TensorId add_tensor(int64_t position, TensorAdder& adder);
  void add_tensors_of_files(TensorAdder& adder);

  // Dropping the last C++ reference to a Python tensor takes the GIL, for which a background thread
  // would wait milliseconds each time. These outlast a save's own references.
  std::vector<at::Tensor> tensors_;
  std::vector<at::Tensor> tensors_of_files_;
  Ints traits_;
  std::unordered_multimap<int64_t, at::Tensor> owners_;
  std::vector<Partition> partitions_;
  std::vector<Shard> shards_;
  Ints shard_of_;  // For each tensor, which of those it is, or -1.
  std::unordered_map<int64_t, std::vector<std::pair<Shape, at::Tensor>>> parts_;  // By partition.

  std::map<NodeId, std::exception_ptr> refusals_;  // Of tensors.
  bool keeps_refusals_ = false;
  bool will_copy_ = true;

  std::shared_ptr<DescribedState> state_ = std::make_shared<DescribedState>();
};

// The error that Python's text for one stands for.
std::exception_ptr to_exception(const std::string& error);

// A graph on its way up, as the tuple (forms, children, labels, a reference to each of `wanted`).
c10::IValue to_columns(const Graph& graph, const std::vector<NodeId>& wanted = {kRoot});

}  // namespace torchcairn::ops
