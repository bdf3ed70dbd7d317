#pragma once

#include "storage/remote/driver.h"

namespace torchcairn::s3 {

// With the settings that the environment has now.
std::shared_ptr<FileSystem> open_bucket(std::string name, Pause pause);

}  // namespace torchcairn::s3
