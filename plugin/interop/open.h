// Tells formats apart by their contents, and opens them.
#pragma once

#include "checkpoint/source.h"

namespace torchcairn {

enum class Format : uint8_t {
  kTorchcairn,
  kSafetensors,  // A file, or a Hugging Face directory.
  kTensorFlow,   // A prefix, its index file, a SavedModel, or a directory of checkpoints.
  kTorch,        // A torch.save file.
  kDistributed,  // A torch.distributed.checkpoint directory.
};

// "torchcairn", "safetensors", "tf", "torch" or "dcp".
std::string_view format_name(Format format);
std::optional<Format> format_named(std::string_view name);

// Whether the format is built on pickle, so that only the Python package reads or writes it.
constexpr bool needs_python(Format format) {
  return format == Format::kTorch || format == Format::kDistributed;
}

// Whether damage to a tensor's bytes can be noticed.
bool has_checksums(const std::string& path);

// If there is no checkpoint at `path`, the error says what is there instead.
Format format_of(const std::string& path);

// Fails as format_of() does, and with UnsupportedError for a format that needs Python.
std::shared_ptr<Source> open_source(const std::string& path);

inline SourceOpener opener_for(std::string path) {
  return [path = std::move(path)] { return open_source(path); };
}

// The same, except that a manager's run stands for its latest step.
SourceOpener latest_opener_for(std::string path);

}  // namespace torchcairn
