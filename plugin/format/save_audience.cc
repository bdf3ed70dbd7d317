#include "format/save_audience.h"

#include "format/names.h"

namespace torchcairn {
namespace {

Audience audience_of_files(const Location& directory,
                           const std::function<bool(const std::string&)>& counts) {
  Audience audience;
  for (const FileInfo& entry : directory.list()) {
    if (!entry.is_directory && counts(entry.name))
      audience.narrow_to(audience_of(directory / entry.name));
  }
  return audience;
}

}  // namespace

Audience checkpoint_audience(const Location& directory) {
  if (!has_permissions(directory)) return {};
  return audience_of_files(directory, [](const std::string& name) {
    return name == kManifestName || save_id_of(name).has_value();
  });
}

Audience replaced_audience(const Location& directory) {
  if (!has_permissions(directory)) return {};
  if ((directory / kManifestName).stat()) return checkpoint_audience(directory);
  return audience_of_files(directory,
                           [](const std::string& name) { return !name.starts_with('.'); });
}

Location directory_of_save(Location directory, std::string_view save_id) {
  Audience audience = audience_of(directory / marker_name(save_id));
  audience.narrow_to(audience_of(directory / kManifestName));  // NFS may show the marker late.
  return limited_to(std::move(directory), audience);
}

}  // namespace torchcairn
