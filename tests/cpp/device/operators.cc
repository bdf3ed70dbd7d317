// Copies, fills, joins, norms and the arithmetic of checksums are queued. Views need no memory, and
// all else runs on the CPU, between blocking copies.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sum.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <thread>

#include "simulated.h"

namespace simulated {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// A CPU tensor of the same bytes, which keeps none of them alive.
at::Tensor reachable(const at::Tensor& tensor) {
  void* data = tensor.is_cpu() ? tensor.data_ptr() : real_address(tensor.data_ptr());
  at::Tensor twin =
      at::from_blob(data, tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()));
  twin._set_conj(tensor.is_conj());
  twin._set_neg(tensor.is_neg());
  return twin;
}

void sleep_for(int64_t microseconds) {
  std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
}

void launch(c10::Device device, std::function<void()> kernel) {
  enqueue(current_stream(device), [kernel = std::move(kernel), delay = number("delay")] {
    const c10::InferenceMode no_autograd;
    if (delay > 0) sleep_for(delay);
    kernel();
  });
}

void queue_copy(const at::Tensor& from, const at::Tensor& to) {
  launch((to.is_cpu() ? from : to).device(),
         [from = reachable(from), to = reachable(to)] { to.copy_(from); });
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  if (!from.is_cpu() && !to.is_cpu()) {
    if (from.device() != to.device()) synchronize(current_stream(from.device()));
    queue_copy(from, to);
    if (from.device() != to.device()) synchronize(current_stream(to.device()));
    return to;
  }
  const at::Tensor& host = to.is_cpu() ? to : from;
  const bool is_plain = from.is_contiguous() && to.is_contiguous() && from.dtype() == to.dtype();
  const bool is_direct = is_plain && is_pinned(host.const_data_ptr());
  const size_t registered = registered_from(host.const_data_ptr());
  TORCH_CHECK(!is_plain || registered == 0 || registered >= host.nbytes(),
              "invalid argument: a copy must lie within one registered range");
  add("copies");
  add(to.is_cpu() ? "bytes down" : "bytes up", static_cast<int64_t>(from.nbytes()));
  if (!is_direct) add("unpinned bytes", static_cast<int64_t>(from.nbytes()));
  // As CUDA does, it awaits the upload to a temporary, and leaves the scatter queued.
  const bool scatters = !to.is_cpu() && !to.is_contiguous();
  const at::Tensor landing = scatters ? at::empty(to.sizes(), to.options()) : to;
  queue_copy(from, landing);
  if (!non_blocking || !is_direct) synchronize(current_stream((to.is_cpu() ? from : to).device()));
  if (scatters) queue_copy(landing, to);
  return to;
}

at::Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, device_allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, device_allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

// Unlike a real one, this keeps no contents. The fallback's outputs have none yet.
// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the operator has that signature.
const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef shape,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() == shape) return tensor;
  TORCH_CHECK(tensor.numel() == 0, "the simulated device resizes only empty tensors");
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(
      at::empty(shape, tensor.options()).storage());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), std::nullopt), /*non_blocking=*/false);
}

at::Tensor& fill(at::Tensor& tensor, const at::Scalar& value) {
  if (tensor.numel() > 0)
    launch(tensor.device(), [target = reachable(tensor), value] { target.fill_(value); });
  return tensor;
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

at::Tensor multiply(const at::Tensor& a, const at::Tensor& b) {
  const bool is_by_columns = a.dim() == 2 && b.dim() == 1 && a.size(1) == b.size(0);
  if (!is_by_columns || a.device() != b.device() || a.dtype() != at::kInt || b.dtype() != at::kLong)
    return at::native::call_fallback_fn<&on_cpu, at::_ops::mul_Tensor>::call(a, b);
  at::Tensor product = at::empty(a.sizes(), b.options());
  launch(a.device(), [a = reachable(a), b = reachable(b), out = reachable(product)] {
    out.copy_(at::mul(a, b));
  });
  return product;
}

at::Tensor sum(const at::Tensor& tensor, at::OptionalIntArrayRef axes, bool keeps,
               std::optional<at::ScalarType> dtype) {
  const bool is_of_rows = tensor.dim() == 2 && axes && axes->equals({1}) && !keeps && !dtype;
  if (!is_of_rows || tensor.dtype() != at::kLong) {
    return at::native::call_fallback_fn<&on_cpu, at::_ops::sum_dim_IntList>::call(tensor, axes,
                                                                                  keeps, dtype);
  }
  at::Tensor sums = at::empty({tensor.size(0)}, tensor.options());
  launch(tensor.device(),
         [rows = reachable(tensor), out = reachable(sums)] { out.copy_(at::sum(rows, 1)); });
  return sums;
}

at::Tensor vector_norm(const at::Tensor& tensor, const at::Scalar& order,
                       at::OptionalIntArrayRef axes, bool keeps,
                       std::optional<at::ScalarType> dtype) {
  if (axes || keeps || dtype || tensor.is_complex()) {
    return at::native::call_fallback_fn<&on_cpu, at::_ops::linalg_vector_norm>::call(
        tensor, order, axes, keeps, dtype);
  }
  at::Tensor norm = at::empty({}, tensor.options());
  launch(tensor.device(), [all = reachable(tensor), order, out = reachable(norm)] {
    out.copy_(at::linalg_vector_norm(all, order));
  });
  return norm;
}

at::Tensor concatenate(const at::ITensorListRef& list, int64_t axis) {
  const std::vector<at::Tensor> tensors(list.begin(), list.end());
  std::vector<int64_t> shape = tensors.at(0).sizes().vec();
  axis = c10::maybe_wrap_dim(axis, tensors[0].dim());
  shape[axis] = 0;
  std::vector<at::Tensor> parts;
  for (const at::Tensor& tensor : tensors)
    shape[axis] += parts.emplace_back(reachable(tensor)).size(axis);
  at::Tensor joined = at::empty(shape, tensors[0].options());
  launch(joined.device(),
         [parts, axis, out = reachable(joined)] { out.copy_(at::cat(parts, axis)); });
  return joined;
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return has_allocated(device); }
  at::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  bool isPinnedPtr(const void* data) const override {
    check_driver();
    return is_pinned(data);
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    TORCH_CHECK(size == 0, "the simulated device resizes a storage only to free it");
    storage.set_data_ptr_noswap({nullptr, storage.device()});
    storage.set_nbytes(0);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    static const std::array generators = {at::detail::createCPUGenerator(),
                                          at::detail::createCPUGenerator()};
    return generators.at(device < 0 ? current_device().index() : device);
  }
};

}  // namespace

TORCH_LIBRARY(simulated, library) {
  c10::SetAllocator(kType, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  library.def("add(str name, int amount) -> int", add);
  library.def("stall(float seconds) -> ()", [](double seconds) {
    enqueue(current_stream(current_device()),
            [=] { sleep_for(static_cast<int64_t>(seconds * 1e6)); });
  });
  library.def("generator(int device) -> Generator?", [](int64_t device) {
    return at::detail::getPrivateUse1Hooks().getDefaultGenerator(
        static_cast<c10::DeviceIndex>(device));
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("fill_.Scalar", fill);
  library.impl("cat", concatenate);
  library.impl("record_stream", [](at::Tensor& tensor, c10::Stream stream) {
    record_stream(tensor.storage().data_ptr(), stream);
  });
  library.impl("mul.Tensor", multiply);
  library.impl("sum.dim_IntList", sum);
  library.impl("linalg_vector_norm", vector_norm);
  library.impl("zero_", [](at::Tensor& tensor) -> at::Tensor& { return fill(tensor, 0); });
}

TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
}

}  // namespace simulated
