// safetensors files, alone or as the shards of a Hugging Face directory.
#pragma once

#include "interop/convert/writer.h"

namespace torchcairn {

// `files` are a single one, the shards that `index` names, or the slices of all ranks.
std::shared_ptr<Source> open_safetensors(const std::vector<Location>& files,
                                         const std::optional<Location>& index,
                                         std::optional<int64_t> ranks);

// Writes one file if the destination ends in ".safetensors", and a directory otherwise.
std::unique_ptr<FormatWriter> safetensors_writer(Conversion& conversion);

}  // namespace torchcairn
