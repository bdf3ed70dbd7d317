// What goes into the files for other programs.
#pragma once

#include "engine/file_encoding.h"
#include "graph/keys.h"
#include "live/live_state.h"

namespace torchcairn {

// `keys` has the key for each file's name. A tied tensor goes by the first of its names. Throws
// InvalidArgumentError for a key that names nothing, and UnsupportedError for a tensor that such a
// file cannot hold, or that would be in two.
std::vector<ExposedFile> choose_exposed_files(const Graph& graph,
                                              const std::vector<KeyEntry>& entries,
                                              const std::map<std::string, std::string>& keys);

// `stored` has the checkpoint's id for each of rank 0's tensors that is saved. A torch.save file
// that would lack a tensor, or have it in another dtype, gets none, so that loading it fails.
ExposedFile exposed_file_of(const LibraryFile& file, const Graph& live, const Graph& graph,
                            const std::map<TensorId, TensorId>& stored);

[[noreturn]] void refuse_to_expose(std::string_view key, std::string_view reason);

}  // namespace torchcairn
