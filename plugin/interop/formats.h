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
  kDeepSpeed,    // A checkpoint of its ZeRO.
  kSliced,       // torch.save files with one rank's DTensors each, as verl writes them.
};

// "torchcairn", "safetensors", "tf", "torch", "dcp", "npz", "torchscript", "pt2", "deepspeed" or
// "verl".
std::string_view format_name(Format format);
std::optional<Format> format_named(std::string_view name);

// Whether `format` is one of LibTorch's archives, which hold code besides tensors and are only
// read.
constexpr bool is_libtorch(Format format) {
  return format == Format::kScript || format == Format::kExported;
}

// Throws FormatError, with a guess at what the file is, unless it is a checkpoint or an index.
Format format_of_file(const Location& location);

// The record that each archive of torch.save has, and what to say of a folder that holds one.
constexpr std::string_view kPickleName = "data.pkl";
std::string unpacked_hint(const Location& folder);

// Whether damage to a tensor's bytes in the file can be noticed.
bool file_has_checksums(const Location& file, Format format);

}  // namespace torchcairn
