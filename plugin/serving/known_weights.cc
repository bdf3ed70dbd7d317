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

// Those of the weights of the `served` step that can stand for their saved tensors.
HeldStep held_step(const KnownWeights& known, const std::string& served, const Graph& saved) {
  HeldStep held{served, {}};
  for (const KnownWeight& weight : std::views::values(known)) {
    if (weight.step != served || weight.tensor >= saved.tensors.size()) continue;
    const TensorSpec& spec = saved.tensors[weight.tensor];
    const DType dtype = weight.array->dtype();
    const bool is_wider =
        is_floating(dtype) && element_size(dtype) > element_size(spec.stored_dtype);
    if (weight.array->version() == weight.version && weight.array->shape() == spec.shape &&
        (dtype == spec.stored_dtype || is_wider))
      held.arrays[weight.tensor] = weight.array;
  }
  return held;
}

class ChangedTensors final : public Source {
 public:
  ChangedTensors(std::shared_ptr<NativeSource> source, const LiveState& model, KnownWeights& own,
                 const KnownWeights& twin, std::string served, bool knows_buffers)
      : source_(std::move(source)), own_(own), twin_(twin), served_(std::move(served)) {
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

  // What the twin holds is only believed to be the base. The checksums of the result tell.
  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    if (!summary().delta || served_.empty()) return prepare_once(requests, options);
    const auto is_sound = [this](const std::function<void()>& work) {
      const std::optional<Failure> failure = Failure::of(work);
      if (failure && failure->kind != ErrorKind::kCorruption) failure->raise();
      if (failure) source_->rest_on({});
      return !failure;
    };
    source_->rest_on(held_step(twin_, served_, graph_by_rank()));
    Reading patch;
    if (!is_sound([&] { patch = prepare_once(requests, options); }))
      return prepare_once(requests, options);
    return [this, is_sound, patch, requests, options] {
      if (!is_sound(patch)) prepare_once(requests, options)();
    };
  }

 private:
  Reading prepare_once(std::span<const ReadRequest> requests, const IoOptions& options) {
    source_->prepare(requests, options);  // This opens the files side by side.
    const auto work = std::make_shared<Work>();
    std::vector<const ReadRequest*> ordered;
    for (const ReadRequest& request : requests) ordered.push_back(&request);
    std::ranges::sort(ordered, {}, &ReadRequest::tensor);
    for (const ReadRequest* request : ordered) plan(*request, *work);
    return [this, work, options, read = source_->prepare(work->reads, options)] {
      remember(work->kept);
      for (const auto& [key, weight] : work->filled) own_.erase(key);
      read();
      copy_arrays(work->copies, options);
      remember(work->filled);
    };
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
    const Array* own = holder_of(own_, key, wanted);
    if (own != nullptr && own->address() == array->address()) {
      work.kept[key] = std::move(wanted);
      return;
    }
    if (const Array* twin = holder_of(twin_, key, wanted)) {
      work.copies.push_back({twin, request.array, request.blocks.at(0)});
    } else {
      work.reads.push_back(request);
    }
    work.filled[key] = std::move(wanted);
  }

  void remember(const KnownWeights& weights) {
    for (const auto& [key, weight] : weights)
      (own_[key] = weight).version = weight.array->version();
  }

  std::shared_ptr<NativeSource> source_;
  KnownWeights& own_;
  const KnownWeights& twin_;
  std::string served_;
  std::unordered_map<const Array*, std::pair<std::string, std::shared_ptr<const Array>>> live_;
};

}  // namespace

std::shared_ptr<Source> with_known_weights(std::shared_ptr<NativeSource> source,
                                           const LiveState& model, KnownWeights& own,
                                           const KnownWeights& twin, const std::string& served,
                                           bool knows_buffers) {
  return std::make_shared<ChangedTensors>(std::move(source), model, own, twin, served,
                                          knows_buffers);
}

}  // namespace torchcairn
