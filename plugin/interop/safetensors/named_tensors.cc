#include "interop/safetensors/named_tensors.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/dtype.h"
#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "format/safetensors_header.h"
#include "torchcairn/errors.h"

namespace torchcairn::safetensors {

void NamedTensors::add(const Conversion::Leaf& leaf, const std::string& name) {
  if (std::string reason = obstacle(name, *leaf.vertex); !reason.empty()) {
    conversion_.leave_out(leaf, reason);
  } else if (const auto [known, is_new] = names_.emplace(leaf.vertex->tensor, name); is_new) {
    tensors_.push_back(leaf.vertex->tensor);
  } else {
    conversion_.report.tied[name] = ties_[known->second][name] = known->second;
  }
}

std::optional<DType> NamedTensors::common_dtype() const {
  if (conversion_.options().dtype) return conversion_.options().dtype;
  std::set<DType> dtypes;
  for (const TensorId tensor : tensors_) {
    const TensorSpec& spec = conversion_.spec(tensor);
    if (is_floating(spec.dtype) && !spec.shape.empty()) dtypes.insert(spec.dtype);
  }
  return dtypes.size() == 1 ? std::optional(*dtypes.begin()) : std::nullopt;
}

std::string NamedTensors::obstacle(const std::string& name, const Vertex& vertex) const {
  if (vertex.kind != VertexKind::kTensor) return "safetensors holds only tensors";
  const TensorSpec& spec = conversion_.spec(vertex.tensor);
  if (!safetensors_shape(spec.dtype, spec.shape))
    return formatted("safetensors has no {}", spec.to_string());
  return name != "__metadata__" && is_utf8(name) ? "" : "safetensors does not allow the name";
}

std::string NamedTensors::header_for(const std::vector<TensorId>& tensors) const {
  nlohmann::json header = {{"__metadata__", metadata_}};
  Names ties;
  uint64_t offset = 0;
  for (const TensorId tensor : tensors) {
    const TensorSpec& spec = conversion_.spec(tensor);
    header[name(tensor)] = {{"dtype", safetensors_dtype(spec.dtype)},
                            {"shape", safetensors_shape(spec.dtype, spec.shape).value()},
                            {"data_offsets", {offset, offset + spec.stored_bytes()}}};
    offset += spec.stored_bytes();
    if (const auto tied = ties_.find(name(tensor)); tied != ties_.end())
      ties.insert(tied->second.begin(), tied->second.end());
  }
  if (!ties.empty()) header["__metadata__"][std::string(kTiesEntry)] = nlohmann::json(ties).dump();

  std::string text = header.dump();
  text.resize(aligned_size(sizeof offset + text.size()) - sizeof offset, ' ');
  if (text.size() > kMaxHeaderBytes)
    throw UnsupportedError("one safetensors file cannot list so many tensors. Use smaller shards");
  std::string field;
  append_fixed<uint64_t>(field, text.size());
  return field + text;
}

void NamedTensors::write(const Location& file, std::vector<TensorId> tensors,
                         const Workload& workload) const {
  // safetensors forbids gaps, so the widest dtypes go first to keep every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(), [&](TensorId tensor) {
    return element_size(conversion_.spec(tensor).dtype);
  });
  const std::string header = header_for(tensors);
  stream_to(file, workload, [&](SliceStream& stream) {
    stream.add(bytes_of(header));
    for (const TensorId tensor : tensors) conversion_.write(tensor, stream);
  });
}

}  // namespace torchcairn::safetensors
