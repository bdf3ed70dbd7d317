// A library reads a checkpoint by the names of its exposed files, from a disk of its own machine.
#pragma once

#include "group/operation.h"
#include "restore/native_source.h"

namespace torchcairn {

struct FileRequest {
  std::string folder;  // This rank's own, for what is not at the top of a checkpoint on a disk.
  bool wants_data = false;  // The exposed data files too, and not only the assets.
  // Whether two safetensors files hold the same tensors, though their bytes differ.
  std::function<bool(const Location&, const Location&)> are_alike{};
};

struct ShownFiles {
  std::string path;                  // Where they are.
  std::optional<Summary> summary{};  // Nothing if the checkpoint is the library's own.
};

// Copies them into the folder, and checks each byte. With `is_sound` it may link them instead.
ShownFiles copy_library_files(const Location& checkpoint, const FileRequest& request,
                              bool is_sound);

// Leaves them where they are if that is a disk, and there checks the assets. Throws ConflictError
// if any that holds state has changed since the save. All ranks call it together.
ShownFiles show_library_files(const Location& checkpoint, const FileRequest& request,
                              GroupOperation operation);

// Throws ConflictError for a file at the checkpoint's top that somebody has replaced.
[[noreturn]] void refuse_changed_file(const Location& checkpoint, const std::string& name);

}  // namespace torchcairn
