#pragma once

#include "interop/convert/convert.h"
#include "interop/convert/staging.h"

namespace torchcairn {

// Prepares a conversion that Python finishes by calling torch.save. That call needs all tensors at
// once, so they are laid out in a scratch file, which the Python package maps into memory.
struct TorchExport {
  Graph graph{};
  std::vector<uint64_t> offsets{};  // Of each tensor in `tensor_file`.
  std::string tensor_file{};
  std::unique_ptr<Staging> staging{};  // Of the one file that torch.save is to write.
  ConvertReport report{};
};

TorchExport start_torch_export(Source& source, const std::string& destination,
                               const ConvertRequest& options);

}  // namespace torchcairn
