#pragma once

#include "base/limits.h"
#include "storage/remote/s3/client.h"

namespace torchcairn::s3 {

constexpr uint64_t kPartSize = 10 * kMiB;
constexpr uint64_t kMostParts = 10'000;

// A file of up to one part takes one request. Destroying a larger one early aborts its upload.
std::unique_ptr<WritableFile> start_upload(std::shared_ptr<Client> client, std::string key);

}  // namespace torchcairn::s3
