#pragma once

#include "storage/remote/s3/client.h"

namespace torchcairn::s3 {

// One request finds the object's size and fetches its start, which is all of most manifests.
std::unique_ptr<ReadableFile> start_download(std::shared_ptr<Client> client, std::string key);

}  // namespace torchcairn::s3
