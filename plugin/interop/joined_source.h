#pragma once

#include "interop/find.h"
#include "restore/source.h"

namespace torchcairn {

// An open part, or one shard of it.
struct OpenPart {
  std::string key;
  std::shared_ptr<Source> source;
};

// The parts as one checkpoint. Those that share a key are flat dicts, and are merged. The other
// files of `found`'s directory are its assets, or else its omissions.
std::shared_ptr<Source> joined_source(std::string path, Found found, std::vector<OpenPart> parts);

}  // namespace torchcairn
