// The formats that torchcairn knows, and how to tell a file's by its contents.
#pragma once

#include "storage/location.h"

namespace torchcairn {

enum class Format : uint8_t {
  kTorchcairn,
  kSafetensors,  // A file, or a Hugging Face directory.
  kTensorFlow,   // A prefix, its index file, a SavedModel, or a directory of checkpoints.
  kTorch,        // A torch.save file, or shards of such.
  kDistributed,  // A torch.distributed.checkpoint directory.
  kNumpy,        // An .npz file.
  kScript,       // A TorchScript archive, which is what torch::save writes too.
  kExported,     // A .pt2 file from torch.export.
};

// "torchcairn", "safetensors", "tf", "torch", "dcp", "npz", "torchscript" or "pt2".
std::string_view format_name(Format format);
std::optional<Format> format_named(std::string_view name);

// Whether only the Python package reads or writes the format.
constexpr bool needs_python(Format format) {
  return format == Format::kTorch || format == Format::kDistributed || format == Format::kNumpy;
}

// Whether it is one of LibTorch's archives, which hold code besides tensors and are only read.
constexpr bool is_libtorch(Format format) {
  return format == Format::kScript || format == Format::kExported;
}

// Throws FormatError, with a guess at what the file is, unless it is a checkpoint or an index.
Format format_of_file(const Location& location);

// Whether damage to a tensor's bytes in the file can be noticed.
bool file_has_checksums(const Location& file, Format format);

}  // namespace torchcairn
