#include "interop/loaded_source.h"

#include "base/text.h"
#include "interop/foreign_keys.h"
#include "interop/foreign_source.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

class LoadedSource final : public ForeignSource {
 public:
  LoadedSource(std::string path, LiveState state, const std::vector<std::string>& as_saved)
      : ForeignSource(std::move(path)) {
    graph_ = state.graph;
    for (TensorId tensor = 0; tensor < state.tensors.size(); ++tensor) {
      TensorSpec& spec = graph_.tensors[tensor];
      if (spec.traits.unallocated || state.tensors[tensor].blocks() != whole_blocks(spec.shape))
        throw UnsupportedError(quote(this->path()) + " has a tensor without all of its data");
      spec.traits = {};
    }
    for (Vertex& vertex : graph_.vertices) vertex.traits = {};
    normalise_keys(graph_, as_saved);
    check_keys_differ(graph_, walk_keys(graph_));
    memory_ = memory_source(this->path(), std::move(state));
    finish_opening("torch.save");
  }

  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    return memory_->prepare(requests, options);
  }

 private:
  std::shared_ptr<Source> memory_;
};

}  // namespace

std::shared_ptr<Source> loaded_source(std::string path, LiveState state,
                                      const std::vector<std::string>& as_saved) {
  return std::make_shared<LoadedSource>(std::move(path), std::move(state), as_saved);
}

}  // namespace torchcairn
