// Has the Python package write a torch.save file. The interpreter is $TORCHCAIRN_PYTHON, or else
// python3.
#pragma once

#include "interop/convert/convert.h"

namespace torchcairn::cli {

struct ConvertSources {
  std::vector<std::string> paths;
  std::vector<std::string> wanted;               // As for find_checkpoint().
  std::optional<std::vector<double>> weights{};  // Set for an average.
  std::optional<int64_t> ranks{};
};

// Throws what the package raised, and UnsupportedError if it is absent.
ConvertReport convert_in_python(const ConvertSources& sources, const std::string& destination,
                                const ConvertRequest& options, bool is_for_library);

}  // namespace torchcairn::cli
