// Sets up Arrow's clients from the environment.
#pragma once

#include "torchcairn/file_system.h"

namespace torchcairn {

std::shared_ptr<FileSystem> open_gcs(const std::string& bucket);
// `host` is a name node with its port, or empty for the default one.
std::shared_ptr<FileSystem> open_hdfs(const std::string& host);

}  // namespace torchcairn
