#include "serving/served_step.h"

#include "base/text.h"
#include "interop/open.h"
#include "restore/load.h"

namespace torchcairn {

ServedStep::Contents::Contents(Source& source, int64_t step, std::string path, size_t room)
    : step(step), path(std::move(path)), summary(source.summary()) {
  if (summary.record) metrics = summary.record->metrics;
  std::vector<AssetFile> files = source.assets();
  std::ranges::sort(files, {}, &AssetFile::size);
  for (const AssetFile& file : files) {
    sizes[file.name] = file.size;
    if (file.size > room) continue;
    room -= file.size;
    try {
      assets[file.name] = {.contents = source.read_asset(file), .is_json = file.is_json};
    } catch (const CorruptionError&) {  // The weights can serve. Whoever asks for it hears of this.
      continue;
    }
  }
}

Asset ServedStep::Contents::asset(const std::string& name) const {
  if (const auto known = assets.find(name); known != assets.end()) return known->second;
  if (!sizes.contains(name))
    throw NotFoundError(formatted("{} has no asset {}", quote(path), quote(name)));
  const auto open = [this] {
    std::shared_ptr<Source> source = open_source(path);
    if (source->summary().save_id == summary.save_id) return source;
    throw ReplacedError(quote(path) + " has been replaced since its weights were read");
  };
  return load_asset(open, name);
}

int64_t ServedStep::step() const { return contents_->step; }
const std::string& ServedStep::path() const { return contents_->path; }
const Value& ServedStep::metadata() const { return contents_->summary.metadata; }
const Metrics& ServedStep::metrics() const { return contents_->metrics; }
const std::map<std::string, uint64_t>& ServedStep::assets() const { return contents_->sizes; }
std::string ServedStep::asset(const std::string& name) const {
  return contents_->asset(name).contents;
}

}  // namespace torchcairn
