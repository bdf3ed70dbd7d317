#include "adapters/tensors.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>

#include "adapters/device_runtime.h"
#include "adapters/lent_memory.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "base/text.h"
#include "engine/pieced_array.h"
#include "graph/keys.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

void check_supported(const at::Tensor& tensor) {
  if (!tensor.defined()) throw UnsupportedError("it is an undefined tensor");
  if (tensor.key_set().has(c10::DispatchKey::Python)) {
    throw UnsupportedError(
        "it is a tensor subclass with no data of its own. For a DTensor use torchcairn.save and "
        "restore, or pass its local shard with a layout; otherwise pass the ordinary tensors "
        "inside "
        "it");
  }
  if (tensor.is_quantized()) {
    throw UnsupportedError(
        "it is a quantized tensor. Save its int_repr() with its scales and zero points, or "
        "dequantize() it");
  }
  if (tensor.is_nested())
    throw UnsupportedError("it is a nested tensor. Save its unbind() as a list");
  if (tensor.layout() != at::kStrided) {
    throw UnsupportedError(
        "it is a sparse or MKL-DNN tensor. Save its to_dense(), or its indices and values");
  }
  if (!tensor.has_storage() || tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    throw UnsupportedError(
        "it has no storage, as inside a transform or a trace. Checkpoint outside of those");
  }
  if (tensor.is_meta() || tensor._is_zerotensor() || tensor.numel() == 0) return;
  int64_t last = tensor.storage_offset();
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  if (static_cast<size_t>(last + 1) * tensor.itemsize() > tensor.storage().nbytes()) {
    throw UnsupportedError(
        "its storage has been freed, as FSDP does between uses. Pass the module, not its tensors");
  }
}

// Tensors with no data are tied only if they are one object.
const void* address_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_meta() || tensor._is_zerotensor())
    return tensor.unsafeGetTensorImpl();
  return tensor.const_data_ptr();
}

// Of tensors at one address. Lazy clones share it only until one of them is written.
bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  if (!a.is_alias_of(b) && (is_copy_on_write(a.storage()) || is_copy_on_write(b.storage())))
    return false;
  return a.device() == b.device() && a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

// Faulting in 4 kB at a time would cost several times the read itself.
void prefer_huge_pages(const at::Tensor& tensor) {
  constexpr size_t kPage = 4 * kKiB;
  size_t size = tensor.nbytes();
  if (!tensor.is_cpu() || size < 2 * kMiB) return;
  void* start = tensor.mutable_data_ptr();
  madvise(std::align(kPage, kPage, start, size), size / kPage * kPage, MADV_HUGEPAGE);
}

// Work that the caller has queued may still use the memory, under its last owner.
at::Tensor ready_for_filling(at::Tensor fresh) {
  prefer_huge_pages(fresh);
  order_copies_after_caller(fresh.device());
  return fresh;
}

TensorArray& tensor_array_of(const Array& array) {
  const auto* pieced = dynamic_cast<const PiecedArray*>(&array);
  return dynamic_cast<TensorArray&>(pieced != nullptr ? pieced->prototype()
                                                      : const_cast<Array&>(array));
}

std::shared_ptr<Array> new_parts_like(const PiecedArray& model, const at::TensorOptions& options) {
  int64_t elements = 0;
  for (const PiecedArray::Part& part : model.parts()) elements += volume(part.box.shape);
  const at::Tensor flat = ready_for_filling(at::empty({elements}, options));
  std::vector<PiecedArray::Part> parts;
  int64_t start = 0;
  for (const PiecedArray::Part& part : model.parts()) {
    const at::Tensor view = flat.narrow(0, start, volume(part.box.shape)).view(part.box.shape);
    parts.push_back({part.box, std::make_shared<TensorArray>(view)});
    start += view.numel();
  }
  return std::make_shared<PiecedArray>(model.shape(), std::make_shared<TensorArray>(flat),
                                       std::move(parts));
}

}  // namespace

const at::Tensor& tensor_of(const Array& array) { return tensor_array_of(array).tensor(); }

c10::Device device_named(const std::string& name) {
  std::optional<c10::Device> device;
  try {
    device = at::empty({0}, at::device(c10::Device(name))).device();
  } catch (const std::exception& error) {
    throw InvalidArgumentError(
        formatted("cannot use the device {}: {}", quote(name), first_line(error.what())));
  }
  if (device->is_meta())
    throw InvalidArgumentError(
        "the meta device holds no data. Use inspect() for shapes and dtypes");
  return *device;
}

ArrayFactory tensor_factory(const std::string& device) {
  return [fallback = device_named(device)](DType dtype, const Shape& shape, Destination destination,
                                           const Array* model,
                                           const MemoryOrder& order) -> std::shared_ptr<Array> {
    const at::Tensor* live = model == nullptr ? nullptr : &tensor_of(*model);
    const auto options =
        at::dtype(scalar_type_of(dtype))
            .device(live == nullptr || live->is_meta() ? fallback : live->device());
    const auto* pieced = dynamic_cast<const PiecedArray*>(model);
    if (pieced != nullptr && destination == Destination::kLike)
      return new_parts_like(*pieced, options);
    const bool keeps_strides = destination == Destination::kLike && model->shape() == shape &&
                               live->is_non_overlapping_and_dense();
    at::Tensor tensor;
    if (!order.empty() && volume(shape) > 0) {
      tensor = at::empty_strided(shape, strides_in_order(shape, order), options);
    } else {
      tensor = keeps_strides ? at::empty_strided(shape, live->strides(), options)
                             : at::empty(shape, options);
    }
    return std::make_shared<TensorArray>(ready_for_filling(tensor));
  };
}

TensorAdder::TensorAdder(LiveState& state, bool will_copy) : state_(state), will_copy_(will_copy) {
  end_finished_loans();
}

TensorId TensorAdder::add(const at::Tensor& tensor, TensorTraits traits,
                          std::shared_ptr<const Sharding> sharding) {
  check_supported(tensor);
  if (last_at_address_.empty()) last_at_address_.reserve(state_.tensors.capacity());
  TensorId& last = last_at_address_.emplace(address_of(tensor), kNoId).first->second;
  for (TensorId known = last; known != kNoId; known = previous_at_address_[known]) {
    const LiveTensor& other = state_.tensors[known];
    const bool same_sharding =
        other.sharding && sharding ? *other.sharding == *sharding : other.sharding == sharding;
    if (!same_sharding || !is_same_view(tensor, tensor_of(*other.array))) continue;
    TensorTraits& shared = state_.graph.tensors[known].traits;
    shared.buffer |= traits.buffer;
    shared.parameter |= traits.parameter;
    shared.steady &= traits.steady;
    shared.aliased &= traits.aliased;
    return known;
  }

  traits.parameter |= tensor.requires_grad() && tensor.is_leaf();
  traits.steady = traits.steady && can_be_steady(tensor);
  traits.unallocated = traits.unshaped || tensor.is_meta();
  traits.overlapping =
      tensor._is_zerotensor() ||
      (tensor.numel() > 0 && at::has_internal_overlap(tensor) == at::MemOverlap::Yes);
  const TensorId id = state_.add_tensor({array_of(tensor), std::move(sharding)}, traits);
  TensorSpec& spec = state_.graph.tensors[id];
  if (std::ssize(spec.shape) == tensor.dim())
    spec.order = memory_order(tensor.sizes(), tensor.strides());
  previous_at_address_.resize(id + 1);
  previous_at_address_[id] = std::exchange(last, id);
  return id;
}

TensorId TensorAdder::add_parts(const at::Tensor& model, const Shape& whole_shape,
                                const std::vector<std::pair<Shape, at::Tensor>>& parts,
                                TensorTraits traits) {
  if (!is_valid_shape(whole_shape))
    throw InvalidArgumentError(shape_text(whole_shape) + " is not a shape");
  Sharding sharding{whole_shape, whole_shape, {}, {}};
  std::vector<PiecedArray::Part> arrays;
  traits.steady &= can_be_steady(model);
  for (const auto& [origin, tensor] : parts) {
    check_supported(tensor);
    const Box box{origin, tensor.sizes().vec()};
    if (tensor.numel() == 0) continue;
    if (tensor.is_meta()) throw UnsupportedError("its shards are on the meta device");
    if (!lies_within(box, whole_shape) || tensor.scalar_type() != model.scalar_type()) {
      throw InvalidArgumentError(formatted(
          "its shard of shape {} at {} is no part of a {}{}", shape_text(box.shape),
          shape_text(origin), dtype_name(dtype_of(model.scalar_type())), shape_text(whole_shape)));
    }
    traits.steady &= can_be_steady(tensor);
    sharding.blocks.push_back({box, origin});
    arrays.push_back({box, array_of(tensor)});
  }
  return state_.add_tensor(
      {std::make_shared<PiecedArray>(whole_shape, array_of(model), std::move(arrays)),
       std::make_shared<Sharding>(std::move(sharding))},
      traits);
}

void TensorAdder::watch(TensorId tensor, const at::Tensor& owner) {
  tensor_array_of(*state_.tensors[tensor].array).watch(owner);
}

std::shared_ptr<Array> TensorAdder::array_of(const at::Tensor& tensor) {
  if (will_copy_ && !has_waited_ && is_pinned(tensor)) {
    wait_for_caller();
    has_waited_ = true;
  }
  if (will_copy_ && !ordered_.contains(tensor.device())) {
    order_copies_after_caller(tensor.device());
    ordered_.insert(tensor.device());
  }
  return std::make_shared<TensorArray>(tensor);
}

void with_key(const CheckpointError& error, std::string_view key) {
  throw_error(error.kind(), formatted("cannot checkpoint {}: {}", key_text(key), error.message()));
}

}  // namespace torchcairn
