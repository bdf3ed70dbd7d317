// safetensors files, alone or as the shards of a Hugging Face directory.
#pragma once

#include "interop/conversion.h"
#include "storage/location.h"

namespace torchcairn {

constexpr std::string_view kSafetensorsSuffix = ".safetensors";
constexpr std::string_view kSafetensorsIndexSuffix = ".safetensors.index.json";
// The metadata entry that holds a JSON object from names left out to the names they are tied to.
constexpr std::string_view kTiesEntry = "torchcairn.tied";

// A header's name for a dtype; empty if it has none. It counts float4 elements singly, not in
// pairs.
std::string_view safetensors_name(DType dtype);

// `file` is a safetensors file or an index. With `directory`, the text files there become assets.
std::shared_ptr<Source> open_safetensors(const Location& file,
                                         const std::optional<Location>& directory);

// Writes one file if the destination ends in ".safetensors", and a directory otherwise.
void write_safetensors(Conversion& conversion, const Location& destination);

}  // namespace torchcairn
