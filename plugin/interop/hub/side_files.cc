#include "interop/hub/side_files.h"

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "format/names.h"
#include "interop/hub/configs.h"
#include "interop/hub/names.h"
#include "interop/rank_files.h"
#include "torchcairn/errors.h"

namespace torchcairn::hub {
namespace {

// A link can lead back to its own folder.
constexpr size_t kMostFolderLevels = 12;

bool is_dangling(const Location& link) {
  try {
    link.open();
    return false;
  } catch (const NotFoundError&) {
    return true;
  }
}

class SideFileSorter {
 public:
  explicit SideFileSorter(const Found& found) {
    for (const Part& part : found.parts) {
      if (part.format == Format::kDeepSpeed || part.format == Format::kSliced)
        homes_[found.directory.value().path()] = part.format;
      if (part.index) used_.insert(part.index->path());
      for (const Location& file : part.files) {
        used_.insert(file.path());
        has_adapter_ |= is_adapter(file.name());
        homes_[file.directory().path()] = part.format;
        if (part.format == Format::kTensorFlow)
          tensorflow_data_ = file.path().substr(0, file.path().rfind('.')) + ".data-";
      }
    }
  }

  void sort(const Location& folder, const std::string& prefix, size_t level) {
    const auto home = homes_.find(folder.path());
    const auto format = home == homes_.end() ? std::nullopt : std::optional(home->second);
    for (const FileInfo& entry : folder.list()) {
      const Location location = folder / entry.name;
      const std::string name = prefix + entry.name;
      if (is_read(location, format)) continue;
      if (const std::string_view reason = obstacle(entry, location, format, level);
          !reason.empty()) {
        files.left_out[formatted("[{} {}]", entry.is_directory ? "folder" : "file", name)] = reason;
      } else if (entry.is_directory) {
        sort(location, name + "/", level + 1);
      } else {
        files.assets.push_back({name, entry.size, {}});
      }
    }
  }

  SideFiles files;

 private:
  bool is_read(const Location& location, std::optional<Format> format) const {
    return used_.contains(location.path()) ||
           (format == Format::kDeepSpeed &&
            (location.name() == "latest" || location.name().starts_with("zero_to_"))) ||
           (format == Format::kDistributed && location.path().ends_with(".distcp")) ||
           (format == Format::kTensorFlow && location.path().starts_with(tensorflow_data_));
  }

  // Why the entry is no asset, or empty if it is one. `format` is that of the part in its folder.
  std::string_view obstacle(const FileInfo& entry, const Location& location,
                            std::optional<Format> format, size_t level) const {
    if (entry.name.starts_with('.')) return "it is hidden";
    if (!is_bare_name(entry.name)) return "an asset cannot have its name";
    if (entry.is_directory) {
      if (homes_.contains(location.path())) return "";
      if (level == kMostFolderLevels) return "it lies too deep";
      const bool is_other_tag = format == Format::kDeepSpeed && is_zero_tag(location);
      return is_other_tag || is_separate_checkpoint(location) ? "it is a checkpoint of its own"
                                                              : "";
    }
    if (entry.is_link && is_dangling(location)) return "it is a link to nothing";
    if (!tensorflow_data_.empty()) return "only TensorFlow has a use for it";
    const bool is_rival = is_weights(entry.name) && (has_adapter_ || !is_adapter(entry.name));
    const bool is_copy = (format && is_rival) || is_rank_file(entry.name);
    return is_copy ? "it is another copy or variant of the weights" : "";
  }

  std::set<std::string> used_;
  bool has_adapter_ = false;             // Among those.
  std::map<std::string, Format> homes_;  // The folders that hold parts.
  std::string tensorflow_data_;          // How the paths of its data files start.
};

}  // namespace

SideFiles side_files_of(const Found& found) {
  if (!found.directory) return {};
  SideFileSorter sorter(found);
  sorter.sort(*found.directory, "", 0);
  std::ranges::sort(sorter.files.assets, {}, &AssetFile::name);
  return std::move(sorter.files);
}

void check_lacks_no_adapter(const Found& found) {
  const Part& weights = found.parts.front();
  const bool is_hubs = weights.format == Format::kSafetensors || weights.format == Format::kTorch;
  if (!is_hubs || !found.directory || weights.files.empty()) return;
  const std::string base = weights.index.value_or(weights.files[0]).name();
  if (!is_weights(base) || is_adapter(base) || !(*found.directory / kAdapterConfig).stat()) return;
  for (const std::string_view name : usual_weights()) {
    if (!is_adapter(name) || !(*found.directory / name).stat()) continue;
    throw InvalidArgumentError(
        formatted("{} holds a model in {}, and its fine-tuning in {}. Pass each file by itself",
                  found.directory->quoted(), quote(base), quote(name)));
  }
}

std::vector<AssetFile> weights_among_assets(Source& source) {
  std::vector<AssetFile> assets = source.assets();
  std::erase_if(assets, [](const AssetFile& asset) {
    const std::string_view file = std::string_view(asset.name).substr(asset.name.rfind('/') + 1);
    return !file.ends_with(".safetensors") &&
           !(file.ends_with(".bin") && (file.starts_with("pytorch_model") || is_adapter(file)));
  });
  return assets;
}

void warn_of_weights_in_assets(Source& source, std::string_view done) {
  std::vector<std::string> names;
  for (const AssetFile& asset : weights_among_assets(source)) names.push_back(quote(asset.name));
  if (names.empty()) return;
  log_warning(formatted("{} has further weights in {}, which are not {}. Pass each by itself too",
                        quote(source.path()), join_first(names, 8), done));
}

}  // namespace torchcairn::hub
