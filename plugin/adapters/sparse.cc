#include "adapters/sparse.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>

#include "adapters/tensor_array.h"
#include "base/text.h"

namespace torchcairn {
namespace {

struct SparseFormat {
  at::Layout layout;
  std::string_view name;
  bool is_by_row;
};

constexpr auto kSparseFormats =
    std::to_array<SparseFormat>({{at::kSparse, "torch.sparse_coo", true},
                                 {at::kSparseCsr, "torch.sparse_csr", true},
                                 {at::kSparseBsr, "torch.sparse_bsr", true},
                                 {at::kSparseCsc, "torch.sparse_csc", false},
                                 {at::kSparseBsc, "torch.sparse_bsc", false}});

auto sparse_format_of(const at::Tensor& tensor) {
  return std::ranges::find(kSparseFormats, tensor.layout(), &SparseFormat::layout);
}

}  // namespace

bool is_sparse(const at::Tensor& tensor) {
  return tensor.defined() && sparse_format_of(tensor) != kSparseFormats.end();
}

Vertex sparse_vertex(const at::Tensor& tensor) {
  const Value dtype = Value(dtype_name(dtype_of(tensor.scalar_type()))).with_type("torch.dtype");
  return {.kind = VertexKind::kComposite,
          .value = Value::dict({{"format", sparse_format_of(tensor)->name},
                                {"dtype", dtype},
                                {"shape", Value::list_of(tensor.sizes()).with_type("torch.Size")}}),
          .type_name = std::string(kSparseType)};
}

// Coalescing would change the order in which values add up.
State::Items sparse_parts(const at::Tensor& tensor) {
  const at::Tensor it = tensor.detach();
  if (it.is_sparse())
    return {
        {"indices", it._indices()}, {"values", it._values()}, {"is_coalesced", it.is_coalesced()}};
  if (sparse_format_of(it)->is_by_row)
    return {{"crow_indices", it.crow_indices()},
            {"col_indices", it.col_indices()},
            {"values", it.values()}};
  return {{"ccol_indices", it.ccol_indices()},
          {"row_indices", it.row_indices()},
          {"values", it.values()}};
}

// PyTorch makes and uses tensors that its own checks would refuse, such as unsorted ones.
at::Tensor assemble_sparse(const Vertex& vertex, const std::vector<State>& parts) {
  const auto format =
      std::ranges::find(kSparseFormats, vertex.value["format"].as_string(), &SparseFormat::name);
  if (format == kSparseFormats.end() || parts.size() != 3) return {};
  const auto shape = from_value<Shape>(vertex.value["shape"]);
  try {
    if (format->layout == at::kSparse) {
      const at::Tensor values = parts[1].tensor();
      return at::_sparse_coo_tensor_unsafe(parts[0].tensor(), values, shape,
                                           values.options().layout(at::kSparse),
                                           parts[2].value().as_bool());
    }
    const at::Tensor values = parts[2].tensor();
    return at::_sparse_compressed_tensor_unsafe(parts[0].tensor(), parts[1].tensor(), values, shape,
                                                values.options().layout(format->layout));
  } catch (const c10::Error& error) {
    throw MismatchError(formatted("the saved parts make no sparse tensor: {}", error.msg()));
  }
}

detail::Assignment overwrite_sparse(const at::Tensor& live, const State& saved) {
  const at::Tensor fresh = saved.tensor();
  if (fresh.layout() != live.layout() || fresh.sizes() != live.sizes() ||
      fresh.dtype() != live.dtype())
    throw MismatchError("the saved tensor has another layout, shape or dtype than the sparse one");
  return [live, fresh] {
    const at::NoGradGuard no_grad;
    if (live.is_sparse()) return live.set_data(fresh.to(live.device()));
    live.resize_as_sparse_(fresh).copy_(fresh);  // set_data() does nothing for these.
  };
}

}  // namespace torchcairn
