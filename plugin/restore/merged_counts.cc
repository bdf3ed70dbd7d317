#include "restore/merged_counts.h"

#include <algorithm>
#include <cmath>

#include "layout/box.h"

namespace torchcairn {
namespace {

using Reduction = CommonGraph::Reduction;

// As in PyTorch, a NaN is kept, and integers wrap round.
template <typename Number>
Number combined(Reduction reduction, Number total, Number more) {
  if (reduction == Reduction::kMin) return more < total || std::isnan(more) ? more : total;
  if (reduction == Reduction::kMax) return more > total || std::isnan(more) ? more : total;
  if constexpr (std::is_integral_v<Number>) {
    return static_cast<Number>(static_cast<uint64_t>(total) + static_cast<uint64_t>(more));
  } else {
    return total + more;
  }
}

template <typename Number>
void merge_slab(Source& source, const CommonGraph::Merged& merged, const ReadRequest& request,
                const Block& slab, const IoOptions& options) {
  const DType dtype = source.graph().tensors[request.tensor].dtype;
  const Shape& shape = slab.box.shape;
  std::vector<Number> total;
  std::vector<Number> own(volume(shape));
  HostArray array(reinterpret_cast<std::byte*>(own.data()), dtype, shape);
  for (const TensorId tensor : merged.sources) {
    const ReadRequest part{tensor, request.key, &array, {{slab.box, whole(shape).origin}}};
    source.read({&part, 1}, {.memory_budget = options.memory_budget, .threads = 1});
    if (total.empty()) {
      total = own;
    } else {
      std::ranges::transform(total, own, total.begin(),
                             std::bind_front(combined<Number>, merged.reduction));
    }
  }
  for (Number& number : total) {
    if (merged.reduction == Reduction::kMean) number /= static_cast<Number>(merged.sources.size());
  }
  copy_in(*request.array, {slab.local_origin, shape},
          HostView::dense(reinterpret_cast<std::byte*>(total.data()), dtype, shape));
}

}  // namespace

void read_merged(Source& source, const CommonGraph::Merged& merged, const ReadRequest& request,
                 const IoOptions& options) {
  if (request.array == nullptr) return;
  const DType dtype = source.graph().tensors[request.tensor].dtype;
  const auto merge = dtype == DType::kInt32     ? merge_slab<int32_t>
                     : dtype == DType::kInt64   ? merge_slab<int64_t>
                     : dtype == DType::kFloat32 ? merge_slab<float>
                                                : merge_slab<double>;
  for (const Block& block : request.blocks) {
    for_each_slab(block.box, static_cast<int64_t>(options.memory_budget / 32), [&](const Box& box) {
      const Block slab{box, translate(box, block.box.origin, block.local_origin).origin};
      merge(source, merged, request, slab, options);
    });
  }
}

}  // namespace torchcairn
