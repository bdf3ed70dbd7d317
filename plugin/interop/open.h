// Opens a checkpoint of any format.
#pragma once

#include "interop/address.h"
#include "interop/find.h"
#include "restore/source.h"

namespace torchcairn {

struct OpenOptions {
  std::optional<int64_t> ranks{};       // How many have written slices of safetensors files.
  std::vector<std::string> as_saved{};  // As for normalise_keys().
  // The torch.save files that are open already, by path.
  std::map<std::string, std::shared_ptr<Source>> saved_files{};
};

// Opens the torch.save files among `found` ahead of the rest.
void open_saved_files(const Found& found, OpenOptions& options);

std::shared_ptr<Source> open_found(const Location& location, Found found,
                                   const OpenOptions& options = {});

// `wanted` is as for find_checkpoint().
std::shared_ptr<Source> open_address(const Address& address,
                                     const std::vector<std::string>& wanted = {},
                                     const OpenOptions& options = {});

// Each takes a manager's run for its latest step, and fails as find_checkpoint() does.
inline std::shared_ptr<Source> open_source(const std::string& path) { return open_address({path}); }
Format format_of(const std::string& path);
// Whether damage to a tensor's bytes can be noticed.
bool has_checksums(const std::string& path);

inline SourceOpener opener_for(std::string path) {
  return [path = std::move(path)] { return open_source(path); };
}

inline SourceOpener opener_for_weights(std::string path) {
  return [path = std::move(path)] { return open_address({.path = path, .use = Use::kWeights}); };
}

// A restore into a state with an optimizer resumes a training.
Use use_of_restore(const LiveState& state);

}  // namespace torchcairn
