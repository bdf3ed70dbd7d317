// What the sources for other libraries' formats share.
#pragma once

#include "restore/source.h"

namespace torchcairn {

class ForeignSource : public Source {
 public:
  std::string path() const override { return path_; }
  const Summary& summary() const override { return summary_; }
  const Graph& graph() override { return graph_; }

  Omissions omissions() override { return passed_over_; }
  Omissions stand_ins() const override { return stand_ins_; }

 protected:
  explicit ForeignSource(std::string path) : path_(std::move(path)) {}

  // Call when the graph is whole. Warns of what it passes over.
  void finish_opening(std::string producer);

  Summary summary_;
  Graph graph_;
  Omissions passed_over_;  // Tensors that the checkpoint holds, and that are no part of its state.

 private:
  void find_stand_ins();

  std::string path_;
  Omissions stand_ins_;
};

// The vertex for something that cannot be read, and that no call may pass over in silence.
Vertex stand_in(std::string reason);

// Throws CorruptionError, naming `what`, unless the boxes hold each element exactly once.
void check_tiling(const Shape& shape, std::span<const Box* const> boxes, const std::string& what);

// Drops the vertices and tensors that the root does not reach. Returns each tensor's former id.
std::vector<TensorId> drop_unreachable(Graph& graph);

}  // namespace torchcairn
