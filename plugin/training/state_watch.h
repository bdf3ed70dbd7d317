#pragma once

#include "engine/samples.h"
#include "live/live_state.h"

namespace torchcairn {

// Tells whether a state has changed since a moment at which nobody could afford to walk it. It goes
// by the version counters of many tensors and some bytes of a few, and keeps none of them alive.
class StateWatch {
 public:
  // Picks the tensors, unless those from an earlier walk still serve.
  void watch(const LiveState& state, const std::vector<std::string>& exclude);
  // This is the moment. It waits for no work that is queued on a device.
  void mark();
  // The key of a tensor that has been changed, freed or replaced since. One that was freed before
  // the moment says nothing.
  std::optional<std::string> changed_key(const LiveState& now);
  // The key of a weight or a normalization statistic in which those bytes differ now. It waits for
  // the device.
  std::optional<std::string> rewritten_key();
  // The same for the weights that `now` has under those keys, which may be other tensors.
  std::optional<std::string> rewritten_key(const LiveState& now);
  // Whether there are weights to train, and nothing says that they have been since the moment.
  bool is_untrained();
  // Whether those bytes have a NaN now. It waits for the device, and is no moment.
  bool sees_nan() const;

 private:
  struct Watched {
    std::string key;
    std::unique_ptr<WeakArray> array;
    DType dtype;
    bool is_trained;
    std::optional<int64_t> version{};  // At the moment.
  };

  void pick(const LiveState& state, const std::vector<std::string>& exclude);
  bool has_sampled_weights() const;
  std::optional<std::string> first_difference();
  // `arrays` are parallel to `in_samples_`. Those from the first null on say nothing.
  std::optional<std::string> first_difference(std::span<const std::shared_ptr<const Array>> arrays);

  std::vector<std::pair<TensorId, std::string>> picked_;  // With their keys.
  std::string picked_from_;                               // The hash of a sketch, if it was one.
  std::vector<Watched> watched_;
  size_t tensor_count_ = 0;
  bool has_lost_some_ = false;
  std::vector<size_t> sampled_;  // Places among `watched_`.
  std::vector<size_t> in_samples_;
  std::optional<Samples> samples_;
};

}  // namespace torchcairn
