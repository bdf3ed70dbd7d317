// Hands the formats that are built on pickle to the Python package. The interpreter is
// $TORCHCAIRN_PYTHON, or else python3. Both functions throw what the package raised, and
// UnsupportedError if it is absent.
#pragma once

#include "interop/convert/convert.h"

namespace torchcairn::cli {

struct ConvertSources {
  std::vector<std::string> paths;
  std::vector<std::string> wanted;               // As for find_checkpoint().
  std::optional<std::vector<double>> weights{};  // Set for an average.
};

ConvertReport convert_in_python(const ConvertSources& sources, const std::string& destination,
                                const ConvertOptions& options);

void verify_in_python(const std::string& path, const IoOptions& options);

}  // namespace torchcairn::cli
