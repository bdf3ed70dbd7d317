#pragma once

#include "base/limits.h"
#include "storage/remote/s3/client.h"

namespace torchcairn::s3 {

// One request finds the object's size and fetches its start, which is all of most manifests.
std::unique_ptr<ReadableFile> start_download(std::shared_ptr<Client> client, std::string key);

constexpr uint64_t kPartSize = 10 * kMiB;
constexpr uint64_t kMostParts = 10'000;

// A file of up to one part takes one request. Destroying a larger one early aborts its upload.
std::unique_ptr<WritableFile> start_upload(std::shared_ptr<Client> client, std::string key);

}  // namespace torchcairn::s3
