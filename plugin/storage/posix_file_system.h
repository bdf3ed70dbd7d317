// The local file system, with limits on the permissions of what it creates.
#pragma once

#include "storage/audience.h"
#include "torchcairn/file_system.h"

namespace torchcairn {

struct CreationRules {
  Audience audience{};              // Of each file.
  std::string private_directory{};  // The path that is made for its owner alone, if any.
};

std::shared_ptr<FileSystem> posix_file_system(CreationRules rules);

// Null for any other file system.
const CreationRules* creation_rules_of(const FileSystem& file_system);

}  // namespace torchcairn
