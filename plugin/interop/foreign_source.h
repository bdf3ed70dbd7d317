// What the sources for other libraries' formats share.
#pragma once

#include "checkpoint/source.h"

namespace torchcairn {

class ForeignSource : public Source {
 public:
  std::string path() const override { return path_; }
  const Summary& summary() const override { return summary_; }
  const Graph& graph() override { return graph_; }

  Omissions omissions() override { return unreadable_; }

 protected:
  explicit ForeignSource(std::string path) : path_(std::move(path)) {}

  // Call when the graph is whole. Warns of what is unreadable.
  void finish_opening(std::string producer);

  Summary summary_;
  Graph graph_;
  Omissions unreadable_;  // What the checkpoint holds and the graph does not.

 private:
  std::string path_;
};

// Throws CorruptionError, naming `what`, unless the boxes hold each element exactly once.
void check_tiling(const Shape& shape, std::span<const Box* const> boxes, const std::string& what);

// Drops the nodes and tensors that the root does not reach. Returns each tensor's former id.
std::vector<TensorId> drop_unreachable(Graph& graph);

}  // namespace torchcairn
