// The names of files that torchcairn needs only for a moment. A killed process may leave one.
#pragma once

#include <string_view>

namespace torchcairn {

// An empty file that clears a mount's cache.
constexpr std::string_view kProbePrefix = ".torchcairn-probe-";
// A checkpoint that is one file, until it is whole.
constexpr std::string_view kDraftPrefix = ".torchcairn-draft-";
// Reserves the names of a conversion's files on an object store.
constexpr std::string_view kClaimPrefix = ".torchcairn-claim-";

// HDFS shows a file while it is being written, so it is "<name>.<random>._COPYING_" until then.
// Hadoop's own tools know that ending.
constexpr std::string_view kUnfinishedSuffix = "._COPYING_";

constexpr std::string_view name_when_finished(std::string_view name) {
  if (!name.ends_with(kUnfinishedSuffix)) return name;
  name.remove_suffix(kUnfinishedSuffix.size());
  return name.substr(0, name.rfind('.'));
}

}  // namespace torchcairn
