#include "adapters/tensor_array.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <limits>
#include <map>
#include <mutex>
#include <numeric>

#include "adapters/device_runtime.h"
#include "adapters/lent_memory.h"
#include "adapters/transfers.h"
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

// Unlike detach(), this is no operator, so it is quick and no dispatch mode sees it.
at::Tensor alias_of(const at::Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
  return at::Tensor(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
      tensor.unsafeGetTensorImpl()->version_counter(), /*allow_tensor_metadata_change=*/true));
}

// Operators would take several times as long to make this view.
at::Tensor view_of_bytes(c10::Storage storage, at::IntArrayRef sizes, at::IntArrayRef strides,
                         int64_t offset) {
  const c10::DispatchKeySet keys(at::device(storage.device()).computeDispatchKey());
  at::Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                              caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return bytes;
}

// A row for each run.
at::Tensor view_of(const Sample& sample) {
  const at::Tensor& tensor = dynamic_cast<const TensorArray&>(*sample.array).tensor();
  const auto number = [](size_t size) { return static_cast<int64_t>(size); };
  return view_of_bytes(tensor.storage(), {number(sample.count), number(sample.run)},
                       {number(sample.step), 1}, tensor.storage_offset() * tensor.element_size());
}

class WeakTensor final : public WeakArray {
 public:
  WeakTensor(const at::Tensor& tensor, std::vector<c10::VariableVersion> owners)
      : storage_(tensor.storage().getWeakStorageImpl()),
        counters_(std::move(owners)),
        offset_(tensor.storage_offset() * tensor.element_size()),
        size_(tensor.is_non_overlapping_and_dense() ? tensor.numel() * tensor.element_size() : 0) {
    if (!tensor.is_inference())
      counters_.push_back(tensor.unsafeGetTensorImpl()->version_counter());
  }

  std::optional<int64_t> version() const override {
    if (storage_.expired()) return std::nullopt;
    int64_t sum = 0;
    for (const c10::VariableVersion& counter : counters_) sum += counter.current_version();
    return sum;
  }

  std::shared_ptr<const Array> bytes() const override {
    c10::Storage storage(storage_.lock());
    if (!storage || size_ == 0 || std::cmp_less(storage.nbytes(), offset_ + size_)) return nullptr;
    order_copies_after_caller(storage.device());
    return std::make_shared<TensorArray>(view_of_bytes(std::move(storage), {size_}, {1}, offset_));
  }

  bool is_of(const Array& array) const override {
    const auto* other = dynamic_cast<const TensorArray*>(&array);
    return other != nullptr && other->tensor().storage().getWeakStorageImpl() == storage_;
  }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::vector<c10::VariableVersion> counters_;
  int64_t offset_;
  int64_t size_;
};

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
  Transfers& transfers() { return transfers_; }
  std::string name() const override { return stream_.device().str(); }

  HostMemory allocate_pinned(size_t size) override { return allocate_cached_pinned(size, stream_); }

  HostMemory allocate_bulk_pinned(size_t size) override {
    return torchcairn::allocate_bulk_pinned(size, stream_);
  }

  std::function<void()> mark() override { return mark_on(stream_); }

  void hold_back_caller() override { make_wait(current_stream(stream_.device()), stream_); }

  bool holds(const Array& array) const override {
    return array.device() == this && dynamic_cast<const TensorArray*>(&array) != nullptr;
  }

  bool sum_rows(const Array& array, const Box& region, size_t lead,
                std::span<int64_t> sums) override;
  bool is_within(const Array& array, double limit) override;
  void gather(std::span<const Sample> samples, std::byte* out) override;
  std::shared_ptr<DeviceBuffer> make_buffer(size_t size) override;

 private:
  at::Tensor column_factors();

  c10::Stream stream_;
  Transfers transfers_;
  std::mutex factors_mutex_;
  at::Tensor factors_;
};

// What runs under it is queued among the device's copies. Memory that it frees is reused only by
// later ones, so temporaries need no waiting.
class CopyGuard {
 public:
  explicit CopyGuard(const Device* device) {
    if (device != nullptr) scope_.emplace(dynamic_cast<const Accelerator&>(*device).stream());
  }

 private:
  c10::InferenceMode no_autograd_;
  std::optional<DeviceScope> scope_;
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

// The factors are 64 bits wide, so that their products with words are too.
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
  return transfers_.try_with_temporaries([&] {
    const bool lies_in_rows = bytes == size && is_direct_copy(part, part) &&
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
  });
}

bool Accelerator::is_within(const Array& array, double limit) {
  const CopyGuard guard(this);
  const at::Tensor& tensor = dynamic_cast<const TensorArray&>(array).tensor();
  if (tensor.numel() == 0) return true;
  bool is_within = false;
  transfers_.try_with_temporaries([&] {
    const at::Tensor largest =
        at::linalg_vector_norm(tensor, std::numeric_limits<double>::infinity());
    const at::Tensor host = at::empty({}, at::dtype(largest.dtype()).pinned_memory(true));
    is_within = host.copy_(largest).item<double>() < limit;
  });
  return is_within;
}

// One kernel takes many samples.
void Accelerator::gather(std::span<const Sample> samples, std::byte* out) {
  const CopyGuard guard(this);
  std::vector<at::Tensor> views;
  std::vector<int64_t> counts;
  for (const Sample& sample : samples)
    counts.push_back(views.emplace_back(view_of(sample)).size(0));
  const at::Tensor host =
      at::from_blob(out, {std::reduce(counts.begin(), counts.end()), views[0].size(1)}, at::kByte);
  if (transfers_.try_with_temporaries([&] { host.copy_(at::cat(views), /*non_blocking=*/true); }))
    return;
  const std::vector<at::Tensor> places = host.split_with_sizes(counts);
  for (size_t i = 0; i < views.size(); ++i) transfers_.download(views[i], places[i]);
}

std::shared_ptr<DeviceBuffer> Accelerator::make_buffer(size_t size) {
  const CopyGuard guard(this);
  return std::make_shared<TensorBuffer>(
      at::empty({static_cast<int64_t>(size)}, at::dtype(at::kByte).device(stream_.device())));
}

Transfers& transfers_of(Device& device) { return dynamic_cast<Accelerator&>(device).transfers(); }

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
  refuse_capture(caller);
  Accelerator& accelerator = Accelerator::of(device);
  accelerator.transfers().forget_failure();
  make_wait(accelerator.stream(), caller);
}

bool can_be_steady(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_meta()) return true;
  return !tensor._is_zerotensor() && !tensor.is_conj() && !tensor.is_neg() &&
         tensor.is_non_overlapping_and_dense() && can_borrow(tensor.storage());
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
  if (is_copy_on_write(alias_.storage())) space = alias_.storage().unsafeGetStorageImpl();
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
  device_ != nullptr ? transfers_of(*device_).download(region(box), host)
                     : void(host.copy_(region(box)));
}

void TensorArray::write(const Box& box, const HostView& in) {
  const CopyGuard guard(device_);
  const at::Tensor host = host_tensor(in, box.shape);
  device_ != nullptr ? transfers_of(*device_).upload(region(box), host)
                     : void(region(box).copy_(host));
}

std::shared_ptr<Array> TensorArray::borrow() const {
  at::Tensor twin = alias_of(alias_);
  c10::TensorImpl& impl = *twin.unsafeGetTensorImpl();
  if (address() != nullptr) {
    impl.set_storage_keep_dtype(borrow_memory(alias_.storage()));
  } else {
    impl.set_storage_keep_dtype({c10::Storage::use_byte_size_t(), 0, {nullptr, alias_.device()}});
  }
  auto borrowed = std::make_shared<TensorArray>(std::move(twin));
  borrowed->owners_ = owners_;
  return borrowed;
}

void TensorArray::outlive_queued_copies() const {
  if (device_ == nullptr || address() == nullptr) return;
  reserve_for(dynamic_cast<const Accelerator&>(*device_).stream(), alias_.storage());
}

std::unique_ptr<WeakArray> TensorArray::weak() const {
  return address() == nullptr ? nullptr : std::make_unique<WeakTensor>(alias_, owners_);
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
