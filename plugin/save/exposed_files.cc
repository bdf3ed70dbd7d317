#include "save/exposed_files.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/text.h"
#include "format/safetensors_header.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {

void refuse_to_expose(std::string_view key, std::string_view reason) {
  throw UnsupportedError(
      formatted("{} cannot go into a safetensors file of the checkpoint: {}. Save without the "
                "option safetensors, and export with convert()",
                key_text(key), reason));
}

std::vector<ExposedFile> choose_exposed_files(const Graph& graph,
                                              const std::vector<KeyEntry>& entries,
                                              const std::map<std::string, std::string>& keys) {
  std::vector<ExposedFile> files;
  std::map<TensorId, std::string_view> homes;
  for (const auto& [name, prefix] : keys) {
    ExposedFile& file = files.emplace_back(ExposedFile{name, {}});
    bool exists = false;
    for (const KeyEntry& entry : entries) {
      if (!is_under(entry.key, prefix)) continue;
      exists = true;
      const TensorId tensor = graph.vertices[entry.vertex].tensor;
      if (tensor == kNoId || entry.is_optional) continue;
      const TensorSpec& spec = graph.tensors[tensor];
      if (entry.per_rank) refuse_to_expose(entry.key, "it differs between ranks");
      if (entry.is_part) refuse_to_expose(entry.key, "it is only a part of a tensor");
      if (!safetensors_shape(spec.stored_dtype, spec.shape))
        refuse_to_expose(entry.key, formatted("it is {}", dtype_name(spec.stored_dtype)));
      const auto [home, is_first] = homes.try_emplace(tensor, name);
      if (home->second != name)
        refuse_to_expose(entry.key, formatted("it is in {} already", quote(home->second)));
      if (!is_first) continue;
      const std::string_view bare = relative_key(entry.key, prefix);
      file.tensors.push_back(
          {tensor, std::string(bare.empty() ? entry.key : bare), spec.stored_dtype, spec.shape});
    }
    if (!exists) {
      throw InvalidArgumentError(
          formatted("safetensors names {}, but the state has no such key", quote(prefix)));
    }
  }
  return files;
}

ExposedFile exposed_file_of(const LibraryFile& file, const Graph& live, const Graph& graph,
                            const std::map<TensorId, TensorId>& stored) {
  ExposedFile exposed{file.name, {}};
  for (const auto& [name, own] : file.tensors) {
    const TensorSpec& spec = live.tensors.at(own);
    const auto found = stored.find(own);
    const TensorId id = found == stored.end() ? kNoId : found->second;
    const DType dtype = id == kNoId ? spec.dtype : graph.tensors[id].stored_dtype;
    const bool is_excluded = id == kNoId && volume(spec.shape) > 0;
    if (!file.pickle.empty() && (is_excluded || dtype != spec.dtype)) return {file.name, {}};
    if (!is_excluded) exposed.tensors.push_back({id, name, dtype, spec.shape});
  }
  return exposed;
}

}  // namespace torchcairn
