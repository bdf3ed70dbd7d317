#include "interop/convert/input.h"

#include "format/save_audience.h"

namespace torchcairn {
namespace {

// Of `place`, and of the directories between it and `top`.
Audience audience_below(const Location& top, Location place) {
  Audience audience = audience_of(place);
  for (place = place.directory(); place.path().size() > top.path().size();
       place = place.directory()) {
    audience.narrow_to(audience_of(place));
  }
  return audience;
}

// These two formats keep their data in files that a Part does not list.
Audience audience_of_unlisted_data(Format format, const Location& index) {
  Audience audience;
  if (format != Format::kDistributed && format != Format::kTensorFlow) return audience;
  const Location directory = index.directory();
  const std::string prefix = index.name().substr(0, index.name().rfind('.')) + ".data-";
  for (const std::string& name : directory.fs().names(directory.path())) {
    const bool is_data = format == Format::kTensorFlow
                             ? name.starts_with(prefix)
                             : name.ends_with(".distcp") || name.ends_with(".safetensors");
    if (is_data) audience.narrow_to(audience_of(directory / name));
  }
  return audience;
}

Audience audience_of_found(const Location& location, const Found& found) {
  Audience audience = audience_of(location);
  for (const Part& part : found.parts) {
    for (const Location& file : part.files) {
      audience.narrow_to(audience_below(location, file));
      if (part.format == Format::kTorchcairn) audience.narrow_to(checkpoint_audience(file));
    }
    if (!part.files.empty())
      audience.narrow_to(audience_of_unlisted_data(part.format, part.files[0]));
  }
  return audience;
}

}  // namespace

std::shared_ptr<Source> open_to_convert(const Location& location, Found found,
                                        ConvertRequest& options, const OpenOptions& opening) {
  const bool is_local = has_permissions(location);
  if (is_local) options.audience.narrow_to(audience_of_found(location, found));
  std::shared_ptr<Source> source = open_found(location, std::move(found), opening);
  source->hold();
  if (!is_local) return source;
  // A step is as private as its run.
  if (source->summary().record) options.audience.narrow_to(audience_of(location.directory()));
  // The copy of an asset heeds the permissions of the file, but not those of its folder.
  for (const AssetFile& asset : source->assets())
    options.audience.narrow_to(audience_below(location, source->asset_file(asset).directory()));
  return source;
}

}  // namespace torchcairn
