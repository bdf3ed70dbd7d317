// safetensors files, alone or as the shards of a Hugging Face directory.
#pragma once

#include "interop/convert/writer.h"

namespace torchcairn {

// `file` is a safetensors file or an index. With `directory`, the text files there become assets.
std::shared_ptr<Source> open_safetensors(const Location& file,
                                         const std::optional<Location>& directory);

// Writes one file if the destination ends in ".safetensors", and a directory otherwise.
std::unique_ptr<FormatWriter> safetensors_writer(Conversion& conversion);

}  // namespace torchcairn
