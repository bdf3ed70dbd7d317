#include "adapters/tensor_array.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

#include "base/dtype.h"
#include "base/process_local.h"
#include "base/text.h"
#include "engine/checksum.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// PyTorch has no strided copy for the opaque dtypes, so they go as integers of their size.
at::ScalarType copied_as(DType dtype) {
  if (!is_opaque(dtype)) return scalar_type_of(dtype);
  return element_size(dtype) == 1 ? at::kByte : at::kShort;
}

at::Tensor host_tensor(const HostView& view, const Shape& shape) {
  return at::from_blob(view.data, shape, view.strides, at::dtype(copied_as(view.dtype)));
}

// PyTorch copies anything else between the host and a device through unpinned memory, and casts it
// on the host.
bool is_plain_copy(const at::Tensor& on_device, const at::Tensor& host) {
  return on_device.is_contiguous() && host.is_contiguous() &&
         on_device.scalar_type() == host.scalar_type() && !on_device.is_conj() &&
         !on_device.is_neg() && !on_device._is_zerotensor();
}

void queue_download(const at::Tensor& source, const at::Tensor& host) {
  const at::Tensor ready =
      is_plain_copy(source, host)
          ? source
          : at::empty(host.sizes(), host.options().device(source.device())).copy_(source);
  host.copy_(ready, /*non_blocking=*/host.is_contiguous());
}

// The gaps between the host's rows go along, which is quicker than closing them there.
void queue_upload(const at::Tensor& target, const at::Tensor& host) {
  if (is_plain_copy(target, host)) {
    target.copy_(host, /*non_blocking=*/true);
    return;
  }
  const auto length = static_cast<int64_t>(host.storage().nbytes() / host.itemsize());
  const at::Tensor arrived = at::empty({length}, host.options().device(target.device()));
  arrived.copy_(host.as_strided({length}, {1}), /*non_blocking=*/true);
  target.copy_(arrived.as_strided(host.sizes(), host.strides()));
}

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Each use of an event is under a guard. Without one, CUDA's events switch back to a new thread's
// device 0, and so make a context there in every rank.
void make_wait(const c10::Stream& waiting, const c10::Stream& other) {
  const c10::DeviceGuard guard(other.device());
  c10::Event queued(other.device_type());
  queued.record(other);
  queued.block(waiting);
}

std::function<void()> mark_on(const c10::Stream& stream) {
  const c10::Device device = stream.device();
  const c10::DeviceGuard guard(device);
  const std::shared_ptr<c10::Event> queued(new c10::Event(device.type()),
                                           [device](c10::Event* event) {
                                             const c10::DeviceGuard own(device);
                                             std::default_delete<c10::Event>()(event);
                                           });
  queued->record(stream);
  return [queued, device] {
    const c10::DeviceGuard own(device);
    queued->synchronize();
  };
}

// Older versions of PyTorch cannot say.
bool is_capturing(const auto& stream) {
  if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
  return false;
}

// PyTorch hands out a few streams in turn, to NCCL too, so each device takes only one.
class Accelerator final : public Device {
 public:
  static Accelerator& of(c10::Device device) {
    struct Known {
      std::mutex mutex;
      std::unordered_map<c10::Device, Accelerator> by_device;
    };
    auto& known = process_local<Known>();
    const std::scoped_lock lock(known.mutex);
    return known.by_device.try_emplace(device, device).first->second;
  }

  explicit Accelerator(c10::Device device)
      : stream_(c10::impl::VirtualGuardImpl(device.type()).getNewStream(device)) {}

  const c10::Stream& stream() const { return stream_; }
  std::string name() const override { return stream_.device().str(); }

  HostMemory allocate_pinned(size_t size) override {
    const c10::DeviceGuard device(stream_.device());
    const at::Tensor pinned =
        at::empty({static_cast<int64_t>(size)}, at::dtype(at::kByte).pinned_memory(true));
    return {static_cast<std::byte*>(pinned.data_ptr()), [pinned](std::byte*) {}};
  }

  std::function<void()> mark() override { return mark_on(stream_); }

  void hold_back_caller() override { make_wait(current_stream(stream_.device()), stream_); }

  bool holds(const Array& array) const override {
    return array.device() == this && dynamic_cast<const TensorArray*>(&array) != nullptr;
  }

  bool sum_rows(const Array& array, const Box& region, size_t lead,
                std::span<int64_t> sums) override;
  std::shared_ptr<DeviceBuffer> make_buffer(size_t size) override;

 private:
  at::Tensor column_factors();

  c10::Stream stream_;
  std::mutex factors_mutex_;
  at::Tensor factors_;
};

// What runs under it is queued among the device's copies. Memory that it frees is reused only by
// later ones, so temporaries need no waiting.
class CopyGuard {
 public:
  explicit CopyGuard(const Device* device) {
    if (device != nullptr) stream_.reset_stream(dynamic_cast<const Accelerator&>(*device).stream());
  }

 private:
  c10::InferenceMode no_autograd_;
  c10::OptionalStreamGuard stream_;
};

class TensorBuffer final : public DeviceBuffer {
 public:
  explicit TensorBuffer(at::Tensor bytes) : bytes_(std::move(bytes)) {}

  Array& bytes() override { return bytes_; }

  void pack(const Array& array, const Box& region, size_t offset) override {
    const CopyGuard guard(bytes_.device());
    packed(array, region, offset).copy_(dynamic_cast<const TensorArray&>(array).region(region));
  }

  void unpack(Array& array, const Box& region, size_t offset) override {
    const CopyGuard guard(bytes_.device());
    dynamic_cast<const TensorArray&>(array).region(region).copy_(packed(array, region, offset));
  }

  void broadcast(Group& group, size_t size, int root) override {
    const CopyGuard guard(bytes_.device());
    auto* data = static_cast<std::byte*>(bytes_.tensor().data_ptr());
    group.broadcast_on(bytes_.device()->name(), {data, size}, root);
    bytes_.device()->mark()();  // So that a rank that never answers is a timeout.
  }

 private:
  at::Tensor packed(const Array& array, const Box& region, size_t offset) const {
    const auto size = static_cast<int64_t>(volume(region.shape) * element_size(array.dtype()));
    const at::Tensor part = bytes_.tensor().narrow(0, static_cast<int64_t>(offset), size);
    return part.view(copied_as(array.dtype())).view(region.shape);
  }

  TensorArray bytes_;
};

// They are 64 bits wide, so that their products with words are too.
at::Tensor Accelerator::column_factors() {
  const std::scoped_lock lock(factors_mutex_);
  if (factors_.defined()) return factors_;
  const at::Tensor host = at::empty({kChecksumColumns}, at::dtype(at::kLong).pinned_memory(true));
  std::ranges::copy(checksum_column_factors(), host.data_ptr<int64_t>());
  return factors_ = host.to(stream_.device());
}

bool Accelerator::sum_rows(const Array& array, const Box& region, size_t lead,
                           std::span<int64_t> sums) {
  const CopyGuard guard(this);
  const auto rows = std::ssize(sums);
  const auto size = static_cast<int64_t>(sums.size() * kChecksumRowBytes);
  at::Tensor part = dynamic_cast<const TensorArray&>(array).region(region);
  const auto bytes = static_cast<int64_t>(part.numel() * part.itemsize());
  try {
    const bool lies_in_rows = bytes == size && is_plain_copy(part, part) &&
                              part.storage_offset() * part.itemsize() % sizeof(int32_t) == 0;
    if (!lies_in_rows) {
      const at::Tensor padded = at::empty({size}, part.options().dtype(at::kByte)).zero_();
      const at::Tensor place = padded.narrow(0, static_cast<int64_t>(lead), bytes);
      place.view(part.scalar_type()).view(region.shape).copy_(part);
      part = padded;
    }
    const at::Tensor words = part.view(-1).view(at::kInt).view({rows, -1});
    at::from_blob(sums.data(), {rows}, at::kLong)
        .copy_(words.mul(column_factors()).sum(1), /*non_blocking=*/true);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

std::shared_ptr<DeviceBuffer> Accelerator::make_buffer(size_t size) {
  const CopyGuard guard(this);
  return std::make_shared<TensorBuffer>(
      at::empty({static_cast<int64_t>(size)}, at::dtype(at::kByte).device(stream_.device())));
}

// Unlike detach(), this is no operator, so it is quick and no dispatch mode sees it.
at::Tensor alias_of(const at::Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
  return at::Tensor(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
      tensor.unsafeGetTensorImpl()->version_counter(), /*allow_tensor_metadata_change=*/false));
}

}  // namespace

at::ScalarType scalar_type_of(DType dtype) {
  static const auto types = [] {
    std::map<DType, at::ScalarType> found;
    for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
      const auto type = static_cast<at::ScalarType>(number);
      if (const auto known = dtype_named(c10::getDtypeNames(type).first)) found[*known] = type;
    }
    return found;
  }();
  const auto type = types.find(dtype);
  if (type == types.end())
    throw UnsupportedError(
        formatted("this PyTorch has no dtype {}. Upgrade it", dtype_name(dtype)));
  return type->second;
}

DType dtype_of(at::ScalarType type) {
  static const auto dtypes = [] {
    std::array<std::optional<DType>, static_cast<size_t>(at::ScalarType::Undefined)> found;
    for (size_t number = 0; number < found.size(); ++number)
      found.at(number) = dtype_named(c10::getDtypeNames(static_cast<at::ScalarType>(number)).first);
    return found;
  }();
  if (const std::optional<DType> known = dtypes.at(static_cast<size_t>(type))) return *known;
  throw UnsupportedError(
      formatted("its dtype {} cannot be stored. View it as uint8", c10::toString(type)));
}

void order_copies_after_caller(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return;
  const c10::Stream caller = current_stream(device);
  if (is_capturing(caller)) {
    throw UnsupportedError(
        "its stream is being captured into a graph, whose replays would save and restore nothing. "
        "Checkpoint outside of the capture");
  }
  make_wait(Accelerator::of(device).stream(), caller);
}

bool is_pinned(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.numel() > 0 && !tensor._is_zerotensor() &&
         at::globalContext().isPinnedPtr(tensor.const_data_ptr());
}

void wait_for_caller() {
  const at::AcceleratorHooksInterface& hooks = at::globalContext().getAcceleratorHooksInterface();
  const c10::DeviceType type = at::getAccelerator(/*checked=*/true).value_or(at::kCPU);
  for (c10::DeviceIndex index = 0; index < at::accelerator::deviceCount(); ++index) {
    if (hooks.hasPrimaryContext(index)) mark_on(current_stream({type, index}))();
  }
}

bool is_copy_on_write(const at::Tensor& tensor) {
  return c10::impl::cow::is_cow_data_ptr(tensor.storage().data_ptr());
}

TensorArray::TensorArray(at::Tensor tensor)
    : Array(dtype_of(tensor.scalar_type()), tensor.sizes().vec()),
      tensor_(std::move(tensor)),
      alias_(alias_of(tensor_)) {
  if (!tensor_.is_cpu() && !tensor_.is_meta()) device_ = &Accelerator::of(tensor_.device());
  if (!tensor_.is_cpu() || tensor_.is_conj() || tensor_.is_neg() || tensor_._is_zerotensor())
    return;
  // The constant pointer leaves a copy-on-write tensor shared; mark_written() unshares it.
  view_ = {static_cast<std::byte*>(const_cast<void*>(tensor_.const_data_ptr())), dtype(),
           tensor_.strides().vec()};
}

at::Tensor TensorArray::region(const Box& box) const {
  at::Tensor part = alias_;
  for (int64_t axis = 0; axis < part.dim(); ++axis)
    part = part.narrow(axis, box.origin[axis], box.shape[axis]);
  return is_opaque(dtype()) ? part.view(copied_as(dtype())) : part;
}

const void* TensorArray::address() const {
  const bool has_none = alias_.numel() == 0 || alias_.is_meta() || alias_._is_zerotensor();
  return has_none ? nullptr : alias_.const_data_ptr();
}

std::optional<Footprint> TensorArray::footprint() const {
  if (address() == nullptr) return std::nullopt;
  const void* space = device_;
  if (is_copy_on_write(alias_)) space = alias_.storage().unsafeGetStorageImpl();
  return Footprint{space, reinterpret_cast<uintptr_t>(address()), alias_.strides().vec()};
}

std::shared_ptr<Array> TensorArray::laid_over(std::byte* data) const {
  at::Tensor twin = at::from_blob(data, shape(), alias_.strides(), at::dtype(alias_.scalar_type()));
  twin._set_conj(alias_.is_conj());
  twin._set_neg(alias_.is_neg());
  return std::make_shared<TensorArray>(std::move(twin));
}

void TensorArray::watch(const at::Tensor& owner) {
  if (!owner.is_inference()) owners_.push_back(owner.unsafeGetTensorImpl()->version_counter());
}

void TensorArray::read(const Box& box, const HostView& out) const {
  const CopyGuard guard(device_);
  const at::Tensor host = host_tensor(out, box.shape);
  device_ != nullptr ? queue_download(region(box), host) : void(host.copy_(region(box)));
}

void TensorArray::write(const Box& box, const HostView& in) {
  const CopyGuard guard(device_);
  const at::Tensor host = host_tensor(in, box.shape);
  device_ != nullptr ? queue_upload(region(box), host) : void(region(box).copy_(host));
}

int64_t TensorArray::version() const {
  int64_t sum = alias_.is_inference() ? 0 : alias_._version();
  for (const c10::VariableVersion& owner : owners_) sum += owner.current_version();
  return sum;
}

void TensorArray::mark_written() {
  if (view_.data != nullptr) view_.data = static_cast<std::byte*>(alias_.mutable_data_ptr());
  // So that autograd notices, as it would after copy_().
  if (!alias_.is_inference()) alias_.unsafeGetTensorImpl()->bump_version();
}

}  // namespace torchcairn
