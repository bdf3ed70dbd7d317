// Tensors that are made of boxes of saved ones, as a library stacks, splits and transposes them.
#pragma once

#include "restore/source.h"

namespace torchcairn {

// Where a box of a saved tensor goes.
struct Cutout {
  std::string name;  // Of the tensor that it becomes a part of, which has `shape`.
  Shape shape;
  Shape origin;  // In that.
  Box box;
  Shape axes;  // For each axis of that, the box's axis. -1 is for one along which it has size one.
};

// From a list of [name, shape, origin, the box's origin, the box's shape, axes, count]. With a
// count, it stands for as many, which follow each other along the saved tensor's first axis and
// have their numbers in place of the name's star. Throws CorruptionError if it is malformed.
std::vector<Cutout> cutouts_in(const Value& list);

class Assembler {
 public:
  // New tensors are added to `graph`, whose first ones are those of the source.
  explicit Assembler(Graph& graph) : graph_(graph), first_(graph.tensors.size()) {}

  // Throws MismatchError, naming `key`, unless the cutouts take all of the tensor.
  void add(TensorId tensor, std::string_view key, const std::vector<Cutout>& cutouts);
  // The new tensors by their names, in the order of their first parts. Throws MismatchError for one
  // that its parts do not fill.
  std::vector<std::pair<std::string, TensorId>> finish() const;
  // Reads them and all others. `source` must outlive what it returns.
  Source::Reading prepare(Source& source, std::span<const ReadRequest> requests,
                          const IoOptions& options) const;

 private:
  struct Part {
    TensorId tensor = kNoId;
    Cutout cutout;
    Box place;  // In the new tensor.
  };

  Graph& graph_;
  size_t first_;
  std::map<std::string, TensorId> by_name_;
  std::vector<std::vector<Part>> parts_;  // For each new tensor.
};

// `source`, with the tensors at the keys of the dict `cutouts` replaced by what they make. The
// new names are keys too.
std::shared_ptr<Source> assembled_source(std::shared_ptr<Source> source, const Value& cutouts);

}  // namespace torchcairn
