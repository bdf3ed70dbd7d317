// The files of torch.save.
#pragma once

#include "interop/archives/archive.h"
#include "interop/archives/contents.h"

namespace torchcairn::archives {

// The number that a file from before the zip format starts with, pickled.
constexpr std::string_view kOldTorchMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

// Each adds what was saved, and returns its vertex.
VertexId add_saved(Contents& contents, Archive& archive, const Place& place = {});
VertexId add_saved_before_zip(Contents& contents, FileSet& files, uint32_t file);

}  // namespace torchcairn::archives
