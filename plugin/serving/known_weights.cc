#include "serving/known_weights.h"

#include <unordered_map>

#include "base/dtype.h"
#include "engine/array_copy.h"
#include "group/channel.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// Null unless it is shaped like `wanted`, and still holds what has that digest.
const Array* holder_of(const KnownWeights& known, const std::string& key,
                       const KnownWeight& wanted) {
  const auto found = known.find(key);
  if (found == known.end()) return nullptr;
  const auto& [digest, array, version, step, tensor] = found->second;
  const bool holds_it = digest == wanted.digest && array->version() == version &&
                        array->dtype() == wanted.array->dtype() &&
                        array->shape() == wanted.array->shape();
  return holds_it ? array.get() : nullptr;
}

// The weights of the `served` step that can stand for their saved tensors.
HeldStep held_step(const KnownWeights& known, const std::string& served, const Graph& saved) {
  HeldStep held{served, {}, {}};
  std::map<TensorId, std::shared_ptr<const Array>> arrays;
  for (const KnownWeight& weight : std::views::values(known)) {
    if (weight.step != served || weight.tensor >= saved.tensors.size()) continue;
    const TensorSpec& spec = saved.tensors[weight.tensor];
    const DType dtype = weight.array->dtype();
    const bool is_wider =
        is_floating(dtype) && element_size(dtype) > element_size(spec.stored_dtype);
    if (weight.array->version() == weight.version && weight.array->shape() == spec.shape &&
        (dtype == spec.stored_dtype || is_wider))
      arrays[*held.tensors.insert(weight.tensor).first] = weight.array;
  }
  held.read = [arrays = std::move(arrays), &saved](const PieceBytes& bytes) {
    const Piece& piece = *bytes.piece;
    copy_bytes_out(*arrays.at(piece.tensor), piece.box, saved.tensors[piece.tensor].stored_dtype,
                   bytes.offset, bytes.out);
  };
  return held;
}

class ChangedTensors final : public Source {
 public:
  ChangedTensors(std::shared_ptr<NativeSource> source, const LiveState& model, Knowledge knowledge,
                 bool knows_buffers)
      : source_(std::move(source)), known_(std::move(knowledge)) {
    const KeyIndex keys(model.graph, {.choose_rank = own_rank});
    for (const TensorId id : keys.tensors()) {
      const LiveTensor& tensor = model.tensors[id];
      const bool is_whole = tensor.blocks() == whole_blocks(model.graph.tensors[id].shape);
      const TensorTraits& traits = model.graph.tensors[id].traits;
      if (traits.lent || (traits.buffer && !knows_buffers)) continue;
      if (is_whole && tensor.array->address() != nullptr)
        live_[tensor.array.get()] = {std::string(keys.key_of(id)), tensor.array};
    }
  }

  std::string path() const override { return source_->path(); }
  const Summary& summary() const override { return source_->summary(); }
  const Graph& graph() override { return source_->graph(); }
  const Graph& graph_by_rank() override { return source_->graph_by_rank(); }

  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    if (!requests.empty() && requests[0].array == nullptr)
      return source_->prepare(requests, options);
    return [this, requests, options] {
      const bool keeps_shards = summary().delta || !known_.shards.empty();
      std::vector<ReadRequest> shards;
      std::vector<ReadRequest> others;
      for (const ReadRequest& request : requests) {
        const bool is_shard = request.blocks != whole_blocks(graph().tensors[request.tensor].shape);
        (is_shard && keeps_shards ? shards : others).push_back(request);
      }
      source_->read_resting_on(held_step(known_.twin, known_.served, graph_by_rank()),
                               [&] { read_changed(others, options); });
      if (shards.empty()) return;
      known_.shards.fetch(*source_, shards, options);
      known_.shards.fill(shards, options);
    };
  }

 private:
  void read_changed(std::vector<ReadRequest> requests, const IoOptions& options) {
    source_->prepare(requests, options);  // This opens the files side by side.
    Work work;
    std::ranges::sort(requests, {}, &ReadRequest::tensor);
    for (const ReadRequest& request : requests) plan(request, work);
    const Reading read = source_->prepare(work.reads, options);
    remember(work.kept);
    for (const auto& [key, weight] : work.filled) known_.own.erase(key);
    read();
    copy_arrays(work.copies, options);
    remember(work.filled);
  }

  struct Work {
    std::vector<ReadRequest> reads;
    std::vector<ArrayCopy> copies;
    KnownWeights kept;
    KnownWeights filled;
  };

  void plan(const ReadRequest& request, Work& work) {
    const auto live = live_.find(request.array);
    if (live == live_.end()) {
      work.reads.push_back(request);
      return;
    }
    const auto& [key, array] = live->second;
    KnownWeight wanted{source_->digest(request.tensor), array, 0, summary().identity(),
                       request.tensor};
    const Array* own = holder_of(known_.own, key, wanted);
    if (own != nullptr && own->address() == array->address()) {
      work.kept[key] = std::move(wanted);
      return;
    }
    if (const Array* twin = holder_of(known_.twin, key, wanted)) {
      work.copies.push_back({twin, request.array, request.blocks.at(0)});
    } else {
      work.reads.push_back(request);
    }
    work.filled[key] = std::move(wanted);
  }

  void remember(const KnownWeights& weights) {
    for (const auto& [key, weight] : weights)
      (known_.own[key] = weight).version = weight.array->version();
  }

  std::shared_ptr<NativeSource> source_;
  Knowledge known_;
  std::unordered_map<const Array*, std::pair<std::string, std::shared_ptr<const Array>>> live_;
};

}  // namespace

std::shared_ptr<Source> with_known_weights(std::shared_ptr<NativeSource> source,
                                           const LiveState& model, Knowledge knowledge,
                                           bool knows_buffers) {
  return std::make_shared<ChangedTensors>(std::move(source), model, std::move(knowledge),
                                          knows_buffers);
}

}  // namespace torchcairn
