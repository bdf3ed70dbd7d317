#include "format/assets.h"

#include <ranges>
#include <set>

#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "format/hash.h"
#include "format/names.h"
#include "format/save_audience.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// Passes a file to `take` a part at a time, and returns its hash.
std::string stream(const ReadableFile& file, const std::function<void(std::string_view)>& take) {
  if (file.size() == 0) return hash_of("");
  std::string hash;
  ChunkHasher hasher(file.size(), file.size(), hash);
  stream_file(file, [&](std::string_view part) {
    hasher.update(bytes_of(part));
    take(part);
  });
  return hash;
}

// "a" and "a/b" for "a/b/c".
std::set<std::string> folders_of(const std::string& name) {
  std::set<std::string> folders;
  for (size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1))
    folders.insert(name.substr(0, end));
  return folders;
}

class AssetWriter {
 public:
  AssetWriter(const Location& directory, std::optional<std::span<const AssetFile>> present,
              const std::function<void(std::string)>& on_missed_asset)
      : directory_(
            directory_of_save(directory.directory(), save_id_of(directory.name()).value_or("")) /
            directory.name()),
        present_(present),
        on_missed_asset_(on_missed_asset) {
    const Location top = directory.directory();
    if (!has_permissions(top)) return;
    replaced_folders_.push_back(top);
    for (const std::string& name : top.fs().names(top.path())) {
      const std::optional<std::string> save_id = save_id_of(name);
      if (save_id && name == assets_name(*save_id)) replaced_folders_.push_back(top / name);
    }
  }

  void add(const std::string& name, const Asset& asset) {
    if (!asset.path.empty()) {
      covered_.clear();
      const bool was_free = !names_.contains(name);
      copy_layer(name, asset);
      for (const Asset& layer : asset.beneath | std::views::reverse) copy_layer(name, layer);
      if (asset.is_json && was_free && names_.contains(name)) files_.back().is_json = true;
      return;
    }
    is_optional_ = asset.is_optional;
    if (!passes([&] { check_name(name); })) return;
    if (is_present(name, [&] { return hash_of(asset.contents); })) return;
    write_file(prepare(name), asset.contents);
    files_.push_back({name, asset.contents.size(), hash_of(asset.contents), asset.is_json});
  }

  std::vector<AssetFile> finish() && {
    for (const std::string& path : directories_) directory_.fs().sync_directory(path);
    return std::move(files_);
  }

 private:
  bool is_present(const std::string& name, const std::function<std::string()>& hash) const {
    for (const AssetFile& asset : present_.value_or(std::span<const AssetFile>())) {
      if (asset.name == name && asset.hash == hash()) {
        check_asset_file(directory_, asset);  // It may be damaged.
        return true;
      }
      if (!(asset.name + "/").starts_with(name + "/") && !name.starts_with(asset.name + "/"))
        continue;
      throw AlreadyExistsError(formatted(
          "{} has the asset {} already, with other contents. Give the new one another name",
          directory_.directory().quoted(), quote(asset.name)));
    }
    return false;
  }

  // Only an optional asset can fail `check` without an exception. It is then to be left out.
  bool passes(const std::function<void()>& check) const {
    try {
      check();
      return true;
    } catch (const CheckpointError& error) {
      if (!is_optional_ || error.kind() == ErrorKind::kCancelled) throw;
      if (on_missed_asset_)
        on_missed_asset_(std::string(error.message()));
      else
        log_warning(formatted("an asset is left out, since {}", error.message()));
      return false;
    }
  }

  void check_name(const std::string& name) const {
    bool is_taken = names_.contains(name) || folders_.contains(name);
    for (const std::string& folder : folders_of(name)) is_taken |= names_.contains(folder);
    if (is_relative_name(name) && !is_taken) return;
    throw InvalidArgumentError(
        formatted("the asset name {} is taken, or is not a relative path such as 'stats/norm.json'",
                  quote(name)));
  }

  Location prepare(const std::string& name) {
    names_.insert(name);
    folders_.merge(folders_of(name));
    const Location file = directory_ / name;
    const Location parent = file.directory();
    if (directories_.insert(parent.path()).second) make_directories(parent);
    // An attempt that failed may have left something.
    if (const auto left = present_ ? file.stat() : std::nullopt)
      left->is_directory ? remove_tree(file) : file.fs().remove(file.path());
    return limited_to(file, replaced_audience_of(name));
  }

  // Of the files of this name that the checkpoint has had so far, with their directories.
  Audience replaced_audience_of(const std::string& name) const {
    Audience audience;
    for (Location place : replaced_folders_) {
      for (const std::string_view part : split(name, '/')) {
        place = place / part;
        audience.narrow_to(audience_of(place));
      }
    }
    return audience;
  }

  void copy_layer(const std::string& name, const Asset& layer) {
    is_optional_ = layer.is_optional;
    copy(name, Location::resolve(layer.path), {}, 0);
  }

  static std::unique_ptr<ReadableFile> open(const std::string& name, const Location& source) {
    try {
      return source.open();
    } catch (const NotFoundError&) {
      throw NotFoundError(
          formatted("the asset {} has no file at {}", quote(name), source.quoted()));
    }
  }

  // `audience` is that of the asset's directories above `source`.
  void copy(const std::string& name, const Location& source, Audience audience, size_t depth) {
    bool is_directory = false;
    if (!passes([&] { is_directory = source.stat().value_or(FileInfo()).is_directory; })) return;
    const auto cover = covered_.find(name);
    if (cover != covered_.end() && !name.empty() && !(is_directory && cover->second)) return;
    std::vector<FileInfo> entries;
    std::unique_ptr<ReadableFile> in;
    const auto look = [&] {
      if (source.path() == directory_.path() || depth > kMaxValueDepth) {
        throw InvalidArgumentError(
            formatted("the asset {} contains itself or the checkpoint", quote(name)));
      }
      if (is_directory) {
        entries = source.list();
      } else {
        in = open(name, source);
        check_name(name);
        check_file_size(directory_ / name, in->size(), "Split the asset");
      }
      audience.narrow_to(audience_of(source));
    };
    if (!passes(look)) return;
    covered_.emplace(name, is_directory);
    for (const FileInfo& entry : entries) {
      copy(name.empty() ? entry.name : formatted("{}/{}", name, entry.name), source / entry.name,
           audience, depth + 1);
    }
    if (is_directory || is_present(name, [&] { return stream(*in, [](std::string_view) {}); }))
      return;
    const Location target = limited_to(prepare(name), audience);
    const auto out = target.fs().write(target.path(), WriteMode::kCreate);
    const std::string hash = stream(*in, [&](std::string_view part) {
      const Bytes bytes = bytes_of(part);
      out->append({&bytes, 1});
    });
    if (hash.empty()) throw StorageError(source.quoted() + " shrank while it was being copied");
    out->finish();
    files_.push_back({name, in->size(), hash, false});
  }

  Location directory_;
  std::optional<std::span<const AssetFile>> present_;
  const std::function<void(std::string)>& on_missed_asset_;
  std::vector<Location> replaced_folders_;  // Other saves' folders, and the top with its copies.
  std::set<std::string> names_;
  std::set<std::string> folders_;  // Of those names.
  std::set<std::string> directories_;
  std::vector<AssetFile> files_;
  // Of the asset that is being copied.
  std::map<std::string, bool> covered_;  // The names in its upper layers; true for a directory.
  bool is_optional_ = false;
};

}  // namespace

void lay_over(std::map<std::string, Asset>& assets, const std::string& name, Asset asset) {
  Asset& place = assets[name];
  if (name.empty() && !place.path.empty()) {
    std::vector<Asset> layers = std::exchange(place.beneath, {});
    layers.push_back(std::move(place));
    asset.beneath.insert(asset.beneath.begin(), layers.begin(), layers.end());
  }
  place = std::move(asset);
}

std::vector<AssetFile> write_assets(const Location& directory,
                                    const std::map<std::string, Asset>& assets,
                                    std::optional<std::span<const AssetFile>> present,
                                    const std::function<void(std::string)>& on_missed_asset) {
  if (assets.empty()) return {};
  AssetWriter writer(directory, present, on_missed_asset);
  // Of two files of one name, the optional one must come second. The layers of "" may be of both
  // kinds.
  const auto add_named = [&](bool is_optional) {
    for (const auto& [name, asset] : assets) {
      if (!name.empty() && asset.is_optional == is_optional) writer.add(name, asset);
    }
  };
  add_named(/*is_optional=*/false);
  if (assets.contains("")) writer.add("", assets.at(""));
  add_named(/*is_optional=*/true);
  return std::move(writer).finish();
}

// Rank 0's callback without a name may write any.
void check_first_rank_has(const SaveOptions& options, int rank, const Value& asset_names) {
  if (options.write_assets || options.assets.contains("")) return;
  for (const Value& name : asset_names.as_list()) {
    if (name.as_string().empty() || options.assets.contains(name.as_string())) continue;
    throw InvalidArgumentError(
        formatted("rank {} has the asset {}, but only rank 0's assets are stored. Put what belongs "
                  "to one rank in the state",
                  rank, quote(name.as_string())));
  }
}

void stream_asset_file(const Location& directory, const AssetFile& asset,
                       const std::function<void(std::string_view)>& take) {
  const Location location = directory / asset.name;
  if (!location.stat())
    throw CorruptionError(formatted("the asset {} is missing", location.quoted()));
  const auto file = location.open();
  if (file->size() != asset.size || stream(*file, take) != asset.hash) {
    throw CorruptionError(formatted("the asset {} fails its checksum", location.quoted()));
  }
}

void check_asset_file(const Location& directory, const AssetFile& asset) {
  stream_asset_file(directory, asset, [](std::string_view) {});
}

}  // namespace torchcairn
