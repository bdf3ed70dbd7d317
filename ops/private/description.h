#pragma once

#include "adapters/tensors.h"
#include "private/key_arguments.h"
#include "private/rows.h"

namespace torchcairn::ops {

// What a task keeps of a description.
struct DescribedState {
  LiveState live;
  Ints positions;  // For each of its tensors, which of those given it is. Of tied ones, the first.
  std::exception_ptr failure;

  // Both throw the failure. The second is for a save, and may leave the graph a sketch.
  LiveState& get();
  LiveState take_for_save();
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

  // The tensors, with a byte of traits for each. For those at the packed positions `shards`,
  // `partitions` has the number of the way in which they are parts of a whole. `shapes` are the
  // shapes of those wholes that are not their owners'.
  void set_tensors(std::vector<at::Tensor> tensors, std::string traits, const std::string& shards,
                   const std::string& partitions, const c10::Dict<int64_t, Ints>& shapes);
  // Tensors such as DTensors, each with the position of a tensor that it holds. A change to one
  // counts as a change to the other. The positions are packed.
  void set_owners(std::vector<at::Tensor> owners, const std::string& positions);
  // For a save: a file that a library would write. Tensors that the state lacks join it as an
  // annex.
  void add_file(std::string name, std::string pickle, const Strings& names,
                std::vector<at::Tensor> tensors);
  // For a save, before the rows: a long list of doubles in place of the nth plain value.
  void set_doubles(int64_t place, const at::Tensor& doubles);
  // Last, the arguments of Rows, and the list of the plain values. `has_refusals` says that some
  // row stands for an error. That is thrown, unless all its keys are under `exclude`. Without
  // that, exclude() has to follow.
  void set_rows(const std::string& heads, const std::string& children, std::string labels,
                const std::string& values, bool has_refusals, const Maybe<Strings>& exclude);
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
  struct Partition {
    std::function<Sharding(const Shape& whole, const at::Tensor& local)> sharding_of{};
    std::vector<std::pair<Shape, at::Tensor>> parts{};  // Instead of that, with their origins.
    std::multimap<Shape, std::pair<Shape, std::shared_ptr<const Sharding>>> by_whole{};

    const std::shared_ptr<const Sharding>& sharding(const Shape& whole, const at::Tensor& local);
  };
  // What is known of the tensor at one position.
  struct Place {
    int32_t partition = -1;
    int32_t last_owner = -1;
  };

  TensorId add_tensor(size_t position, TensorAdder& adder);
  // Returns the keys and ids of those that the state lacks.
  std::vector<std::pair<std::string, TensorId>> add_tensors_of_files(TensorAdder& adder);

  // Dropping the last C++ reference to a Python tensor takes the GIL, for which a background thread
  // would wait milliseconds each time. These outlast a save's own references.
  std::vector<at::Tensor> tensors_;
  std::vector<at::Tensor> tensors_of_files_;
  std::vector<at::Tensor> owners_;
  std::vector<int32_t> earlier_owners_;  // For each, another owner of the same tensor, or -1.
  std::string traits_;
  std::vector<Place> places_;
  std::vector<Partition> partitions_;
  std::unordered_map<size_t, Shape> wholes_;  // By position.
  Shape whole_;                               // Of the tensor that is being added.
  std::map<size_t, Value> doubles_;

  std::map<VertexId, std::exception_ptr> refusals_;  // Of tensors.
  bool keeps_refusals_ = false;
  bool will_copy_ = true;

  std::shared_ptr<DescribedState> state_ = std::make_shared<DescribedState>();
};

// The error that Python's text for one stands for.
std::exception_ptr to_exception(const std::string& error);

}  // namespace torchcairn::ops
