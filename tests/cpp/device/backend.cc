// Broadcasts between simulated devices. As with NCCL, one is queued on the current stream, waiting
// for it does not block the host, and a bound group takes only its own device.
#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/library.h>

#include <thread>

#include "simulated.h"

namespace simulated {
namespace {

struct Queued final : c10d::Work {
  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
};

class Backend final : public c10d::Backend {
 public:
  explicit Backend(c10::intrusive_ptr<c10d::Backend> wire)
      : c10d::Backend(wire->getRank(), wire->getSize()), wire_(std::move(wire)) {}

  const std::string getBackendName() const override {
    return "simulated";
  }  // NOLINT(*-const-return-type)

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    const at::Tensor& tensor = tensors.at(0);
    TORCH_CHECK(getBoundDeviceId().value_or(tensor.device()) == tensor.device(),
                "the group is bound to another device");
    add("bytes broadcast", static_cast<int64_t>(tensor.nbytes()));
    const at::Tensor bytes =
        at::from_blob(real_address(tensor.data_ptr()), tensor.sizes(), at::dtype(tensor.dtype()));
    enqueue(current_stream(tensor.device()), [wire = wire_, bytes, options] {
      while (number("stuck broadcasts") != 0) std::this_thread::sleep_for(std::chrono::seconds(1));
      std::vector<at::Tensor> carried = {bytes};
      wire->broadcast(carried, options)->wait();
    });
    return c10::make_intrusive<Queued>();
  }

 private:
  c10::intrusive_ptr<c10d::Backend> wire_;
};

// Like one of NCCL alone, the new group takes no host memory.
void make_group(const std::string& name, const std::string& gloo_group,
                std::optional<at::Device> bound) {
  const auto gloo = c10d::resolve_process_group(gloo_group);
  const auto group =
      c10::make_intrusive<c10d::ProcessGroup>(gloo->getStore(), gloo->getRank(), gloo->getSize());
  group->setBoundDeviceId(bound);
  group->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
  group->setBackend(kType, c10d::ProcessGroup::CUSTOM,
                    c10::make_intrusive<Backend>(gloo->getBackend(c10::kCPU)));
  group->setGroupName(name);
  c10d::register_process_group(name, group);
  static auto* kept = new std::vector<c10::intrusive_ptr<c10d::ProcessGroup>>();
  kept->push_back(group);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(simulated, library) {
  library.def("make_group(str name, str gloo_group, Device? bound) -> ()", make_group);
}

}  // namespace simulated
