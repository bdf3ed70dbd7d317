// What goes into the files that the option `safetensors` asks for.
#pragma once

#include "engine/writer.h"
#include "graph/keys.h"

namespace torchcairn {

// `keys` has the key for each file's name. A tied tensor goes by the first of its names. Throws
// InvalidArgumentError for a key that names nothing, and UnsupportedError for a tensor that such a
// file cannot hold, or that would be in two.
std::vector<PlainFile> choose_plain_files(const Graph& graph, const std::vector<KeyEntry>& entries,
                                          const std::map<std::string, std::string>& keys);

[[noreturn]] void refuse_for_plain_file(std::string_view key, std::string_view reason);

}  // namespace torchcairn
