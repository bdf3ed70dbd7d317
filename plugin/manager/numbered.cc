#include "manager/numbered.h"

#include "base/text.h"
#include "format/names.h"
#include "storage/location.h"

namespace torchcairn {

std::optional<std::string> latest_numbered(const std::string& prefix) {
  const Location example = Location::resolve(prefix + "-");
  const Location directory = example.directory();
  const std::string stem = example.name();
  std::optional<int64_t> highest;
  for (const FileInfo& entry : directory.list()) {
    if (!entry.name.starts_with(stem)) continue;
    const std::optional<int64_t> number = parse_int(entry.name.substr(stem.size()));
    if (number > highest && entry.name == formatted("{}{}", stem, number.value_or(0)) &&
        (directory / entry.name / kManifestName).stat()) {
      highest = number;
    }
  }
  return highest ? std::optional(formatted("{}-{}", prefix, *highest)) : std::nullopt;
}

}  // namespace torchcairn
