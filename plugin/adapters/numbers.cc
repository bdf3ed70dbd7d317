#include "adapters/numbers.h"

#include <ATen/ops/from_blob.h>

#include "adapters/describer.h"
#include "base/dtype.h"
#include "base/text.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

template <typename Number>
Value nested_lists(c10::IntArrayRef shape, const Number*& next) {
  if (shape.empty()) return *next++;
  Value::List items;
  items.reserve(shape[0]);
  for (int64_t i = 0; i < shape[0]; ++i) items.push_back(nested_lists(shape.slice(1), next));
  return Value::list(std::move(items));
}

template <typename Number>
Value lists_as(const at::Tensor& numbers) {
  const at::Tensor flat = numbers.to(at::kCPU, c10::CppTypeToScalarType<Number>()).contiguous();
  const auto* next = static_cast<const Number*>(flat.const_data_ptr());
  return nested_lists(flat.sizes(), next);
}

// The numbers themselves are not known when a restore decides.
bool takes_all_of(at::ScalarType live, at::ScalarType saved) {
  if (live == saved) return true;
  const bool is_integer = at::isIntegralType(saved, /*includeBool=*/false);
  if (at::isFloatingType(live))
    return is_integer || (at::isFloatingType(saved) && !is_opaque(dtype_of(saved)) &&
                          at::elementSize(saved) < at::elementSize(live));
  return is_integer && at::elementSize(live) > at::elementSize(saved) &&
         (at::isSignedType(live) || !at::isSignedType(saved));
}

}  // namespace

Value value_of_numbers(const at::Tensor& numbers) {
  detail::PlainSize{.fields = static_cast<size_t>(numbers.numel())}.check();
  if (numbers.is_floating_point()) return lists_as<double>(numbers);
  if (numbers.scalar_type() == at::kBool) return lists_as<bool>(numbers);
  return numbers.scalar_type() == at::kUInt64 ? lists_as<uint64_t>(numbers)
                                              : lists_as<int64_t>(numbers);
}

State detail::numbers(DType dtype, const Shape& shape, void* data, std::shared_ptr<void> owner) {
  return State::of({.owner = std::move(owner),
                    .vertex = {.kind = VertexKind::kTensor,
                               .type_name = std::string(kNumbersType),
                               .traits = {.resizable = true}},
                    .tensor = at::from_blob(data, shape, at::dtype(scalar_type_of(dtype))),
                    .tensor_traits = {.lent = true}});
}

Shape detail::shape_of_numbers(const State& saved, DType dtype, size_t rank) {
  const at::Tensor tensor = saved.tensor();
  if (tensor.layout() == at::kStrided && std::cmp_equal(tensor.dim(), rank) &&
      takes_all_of(scalar_type_of(dtype), tensor.scalar_type()))
    return tensor.sizes().vec();
  throw MismatchError(formatted("saved numbers of {}{}, but it holds {} in {} dimension(s)",
                                dtype_name(dtype_of(tensor.scalar_type())),
                                shape_text(tensor.sizes().vec()), dtype_name(dtype), rank));
}

std::shared_ptr<const void> detail::numbers_in(const State& saved, DType dtype) {
  const auto flat =
      std::make_shared<at::Tensor>(saved.tensor().to(at::kCPU, scalar_type_of(dtype)).contiguous());
  return {flat, flat->const_data_ptr()};
}

void detail::refuse_length(size_t saved, size_t live) {
  throw MismatchError(formatted("saved {} items, but it always has {}", saved, live));
}

}  // namespace torchcairn
