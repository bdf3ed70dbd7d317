#include "save/added_extras.h"

#include "format/assets.h"
#include "format/commit.h"
#include "format/exposure.h"
#include "format/names.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

void check_exposed_names_of(const FileTable& table) {
  std::vector<std::string> names;
  for (const DataFile& file : table.files) {
    if (!file.exposed_as.empty()) names.push_back(file.exposed_as);
  }
  for (const AssetFile& asset : table.assets) names.push_back(asset.name);
  check_exposed_names(names);
}

}  // namespace

Value joined_metadata(const Value& earlier, const Value& later) {
  if (earlier.is_none() || later.is_none()) return later.is_none() ? earlier : later;
  if (earlier.is_dict() != later.is_dict()) {
    throw AlreadyExistsError(
        "the step has metadata already, and only a dict can be added to a dict. Add an asset "
        "instead");
  }
  if (!later.is_dict()) return later;
  Value::List entries = earlier.as_list();
  for (size_t i = 0; i < later.as_list().size(); i += 2) {
    size_t place = 0;
    while (place < entries.size() && entries[place] != later.as_list()[i]) place += 2;
    entries.resize(std::max(entries.size(), place + 2));
    const Value& value = later.as_list()[i + 1];
    Value& entry = entries[place + 1];
    entries[place] = later.as_list()[i];
    entry = entry.is_dict() && value.is_dict() ? joined_metadata(entry, value) : value;
  }
  return Value::list(std::move(entries)).with_type(later.type());
}

void add_extras(const Location& checkpoint, const std::string& save_id, const SaveOptions& extras) {
  bool has_more_to_expose = false;
  amend_manifest(checkpoint, save_id, [&](Manifest& manifest) {
    FileTable& table = manifest.table;
    manifest.summary.metadata = joined_metadata(manifest.summary.metadata, extras.metadata);
    const std::vector<AssetFile> added =
        write_assets(checkpoint / assets_name(save_id), extras.assets, table.assets);
    std::ranges::copy(added, std::back_inserter(table.assets));
    has_more_to_expose = table.exposes_assets && !added.empty();
    if (has_more_to_expose) check_exposed_names_of(table);
  });
  if (has_more_to_expose) expose(checkpoint);
}

}  // namespace torchcairn
