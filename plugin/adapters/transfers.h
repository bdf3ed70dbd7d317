// Copies between one device and host memory, whatever the strides and the dtypes of the two sides.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

namespace torchcairn {

// PyTorch copies anything else between the host and a device through unpinned memory, and casts it
// on the host.
bool is_direct_copy(const at::Tensor& on_device, const at::Tensor& host);

// The device gathers, scatters and casts, in a temporary. If it has no room for one, the host does
// that work, and the call waits for it. Thread-safe. Copies go to the current stream.
class Transfers {
 public:
  void download(const at::Tensor& source, const at::Tensor& host);
  void upload(const at::Tensor& target, const at::Tensor& host);

  // Runs `work`, which needs temporaries, and says whether the device had room for them.
  bool try_with_temporaries(const std::function<void()>& work);
  // Each failure has PyTorch wait for the device and empty its cache, so one is enough until this.
  void forget_failure() { is_full_ = false; }

 private:
  std::atomic<bool> is_full_ = false;
};

}  // namespace torchcairn
