#include "format/exposure.h"

#include <fnmatch.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "format/hash.h"
#include "format/manifest.h"
#include "format/names.h"
#include "storage/privacy.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr std::string_view kStagingName = ".exposing";

std::string_view top_entry_of(std::string_view name) { return name.substr(0, name.find('/')); }

class Exposure {
 public:
  Exposure(Location directory, const std::string& save_id, const FileTable& table)
      : directory_(std::move(directory)), assets_(directory_ / assets_name(save_id)) {
    for (const AssetFile& asset : table.assets) {
      if (table.exposes_assets)
        files_.push_back({asset.name, assets_ / asset.name, asset.size > kLargestCopiedAsset});
    }
    for (const DataFile& file : table.files) {
      if (!file.exposed_as.empty())
        files_.push_back({file.exposed_as, directory_ / file.name, true});
    }
  }

  static Exposure of_current(const Location& directory) {
    ManifestReader reader(directory);
    return {directory, reader.summary().save_id, reader.table()};
  }

  void spare(const std::set<std::string>& names) {
    for (File& file : files_) file.is_spared = names.contains(file.name);
  }

  bool has_entry(std::string_view name) const {
    return std::ranges::any_of(files_,
                               [&](const File& file) { return top_entry_of(file.name) == name; });
  }

  void stage() const {
    if (files_.empty() || directory_.is_on_object_store()) return;
    make_directories(staging());
    for (size_t i = 0; i < files_.size(); ++i) {
      if (!files_[i].is_spared) duplicate(files_[i], staging() / std::to_string(i));
    }
    directory_.fs().sync_directory(staging().path());
  }

  // On an object store each is a copy, which a late request or a rival may have replaced.
  std::optional<std::string> first_outdated_weights() const {
    for (const File& file : files_) {
      if (is_outdated(file)) return file.name;
    }
    return std::nullopt;
  }

  std::vector<std::string> changed() const {
    std::vector<std::string> names;
    for (const File& file : files_) {
      const Location target = directory_ / file.name;
      const std::optional<FileInfo> found = target.stat();
      const std::optional<FileInfo> original = file.source.stat();
      if (!found || !original) continue;
      const bool is_link = file.may_link && found->modified == original->modified;
      if (found->size != original->size ||
          (!is_link && hashes_of(target) != hashes_of(file.source)))
        names.push_back(file.name);
    }
    return names;
  }

  // `is_new` says that whatever has one of the names now is somebody else's.
  void finish(bool is_new) const {
    std::set<std::string> changed;
    for (size_t i = 0; i < files_.size(); ++i) {
      const Location target = directory_ / files_[i].name;
      const Location staged = staging() / std::to_string(i);
      if (directory_.is_on_object_store()) {
        if (is_new || !target.stat() || is_outdated(files_[i])) duplicate(files_[i], target);
      } else if (staged.stat()) {
        changed.insert(move_into_place(staged, target));
      } else if (!files_[i].is_spared && !target.stat()) {
        const Location again = directory_ / data_file_name(new_save_id(), 0, 0);  // For gc to know.
        duplicate(files_[i], again);
        changed.insert(move_into_place(again, target));
        directory_.fs().remove(again.path());  // A rename onto a link to the same file leaves it.
      }
    }
    if (changed.empty()) return;
    for (const std::string& path : changed) directory_.fs().sync_directory(path);
    directory_.fs().remove_directory(staging().path());
    directory_.fs().remove_directory(assets_.path());
  }

  // Puts are not ordered, so whoever is last sees to it that the files are the current save's.
  void finish_as_current() const {
    if (files_.empty() || !directory_.is_on_object_store()) return finish(/*is_new=*/true);
    for (Exposure own = *this;;) {
      std::exception_ptr failure;
      try {
        own.finish(/*is_new=*/true);
      } catch (const NotFoundError&) {
        failure = std::current_exception();
      }
      Exposure current = of_current(directory_);
      if (current.assets_.path() == own.assets_.path()) {
        if (failure) std::rethrow_exception(failure);
        return;
      }
      own.withdraw();
      own = std::move(current);
    }
  }

  void withdraw() const {
    for (const File& file : std::views::reverse(files_)) {
      if (file.is_spared) continue;
      directory_.fs().remove((directory_ / file.name).path());
      for (std::string_view name = file.name; name.find('/') != std::string_view::npos;) {
        name = name.substr(0, name.rfind('/'));
        directory_.fs().remove_directory((directory_ / name).path());
      }
    }
  }

 private:
  struct File {
    std::string name;
    Location source;
    bool may_link;
    bool is_spared = false;
  };

  Location staging() const { return assets_ / kStagingName; }

  bool is_outdated(const File& file) const {
    const Location copy = directory_ / file.name;
    if (!directory_.is_on_object_store() || file.source.directory().path() != directory_.path() ||
        !copy.stat())
      return false;
    return hashes_of(copy) != hashes_of(file.source);
  }

  static std::string hashes_of(const Location& file) {
    std::string hashes;
    stream_file(*file.open(), [&](std::string_view part) { hashes += hash_of(part); });
    return hashes;
  }

  static void duplicate(const File& file, const Location& to) {
    if ((file.may_link || to.is_on_object_store()) && to.fs().copy(file.source.path(), to.path()))
      return;
    copy_file(file.source, limited_to(to, audience_of(file.source)));
  }

  // Returns the directory that has changed.
  std::string move_into_place(const Location& ready, const Location& target) const {
    const Location parent = target.directory();
    make_directories(parent);
    try {
      directory_.fs().rename(ready.path(), target.path());
    } catch (const NotFoundError&) {
      if (!target.stat()) throw;  // Otherwise another process was quicker.
    } catch (const StorageError& error) {
      throw StorageError(formatted("cannot make {}: {}", target.quoted(), error.message()));
    }
    return parent.path();
  }

  Location directory_;
  Location assets_;
  std::vector<File> files_;
};

// Nothing if there is no manifest that can be read, or it exposes nothing or is not `save_id`'s.
std::optional<Exposure> readable_exposure(const Location& directory,
                                          const std::optional<std::string>& save_id = {}) {
  try {
    ManifestReader reader(directory);
    if (!reader.summary().exposes_files || (save_id && save_id != reader.summary().save_id))
      return std::nullopt;
    return Exposure(directory, reader.summary().save_id, reader.table());
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

}  // namespace

void check_exposed_names(const std::vector<std::string>& names) {
  const std::multiset<std::string> all(names.begin(), names.end());
  for (const std::string& name : names) {
    const std::string_view top = top_entry_of(name);
    const auto inner = all.lower_bound(name + "/");
    const bool is_taken =
        all.count(name) > 1 || (inner != all.end() && inner->starts_with(name + "/"));
    if (is_taken || !is_exposable_name(name) || top == kStagingName) {
      throw InvalidArgumentError(
          formatted("{} cannot be put at the top of the checkpoint: the name is taken, or is not a "
                    "relative path such as 'model.safetensors'",
                    quote(name)));
    }
  }
}

EarlierTop::EarlierTop(Location directory) : directory_(std::move(directory)), entries_(list()) {}

std::vector<FileInfo> EarlierTop::list() const {
  try {
    if (!directory_.is_on_object_store()) return directory_.list();
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch): the save will report it.
  }
  return {};
}

std::set<std::string> EarlierTop::written_since() const {
  std::set<std::string> names;
  for (const FileInfo& now : list()) {
    const auto before = std::ranges::find(entries_, now.name, &FileInfo::name);
    const bool is_same =
        before != entries_.end() && before->size == now.size && before->modified == now.modified;
    if (!is_same && !now.is_directory && is_exposable_name(now.name)) names.insert(now.name);
  }
  // An earlier save may have committed meanwhile.
  if (const auto current = names.empty() ? std::nullopt : readable_exposure(directory_)) {
    const std::vector<std::string> changed = current->changed();
    std::erase_if(names, [&](const std::string& name) {
      return current->has_entry(name) && std::ranges::count(changed, name) == 0;
    });
  }
  return names;
}

void commit_and_expose(const Location& directory, const Manifest& manifest,
                       const std::function<void()>& commit, const std::set<std::string>& spared) {
  Exposure exposure(directory, manifest.summary.save_id, manifest.table);
  exposure.spare(spared);
  exposure.stage();
  std::optional<Exposure> replaced = readable_exposure(directory);
  if (replaced) replaced->spare(spared);
  try {
    if (replaced) replaced->withdraw();
    commit();
  } catch (const CheckpointError&) {
    try {
      if (replaced) expose(directory);
    } catch (const CheckpointError& error) {
      log_warning(formatted("the old checkpoint's top lacks files: {}", error.message()));
    }
    throw;
  }
  try {
    exposure.finish_as_current();
  } catch (const CheckpointError& error) {
    throw_error(error.kind(),
                formatted("{} was saved, but its top lacks files, which expose() can add: {}",
                          directory.quoted(), error.message()));
  }
}

void expose(const Location& directory, const std::set<std::string>& spared) {
  Exposure exposure = Exposure::of_current(directory);
  exposure.spare(spared);
  exposure.finish(/*is_new=*/false);
}

void check_exposed_weights(const Location& directory) {
  const std::optional<Exposure> exposure =
      directory.is_on_object_store() ? readable_exposure(directory) : std::nullopt;
  if (const auto name = exposure ? exposure->first_outdated_weights() : std::nullopt) {
    throw CorruptionError((directory / *name).quoted() +
                          " does not hold the checkpoint's weights, which are sound. Call expose() "
                          "to make it again");
  }
}

std::vector<std::string> changed_exposed_files(const Location& directory) {
  return Exposure::of_current(directory).changed();
}

void withdraw_exposed(const Location& directory, const std::optional<std::string>& save_id) {
  if (directory.stat().value_or(FileInfo()).is_link) return;  // The files are another run's.
  if (const auto exposure = readable_exposure(directory, save_id)) exposure->withdraw();
}

void remove_taken_over(const Location& directory, const Manifest& manifest,
                       const std::vector<std::string>& patterns,
                       const std::set<std::string>& spared) {
  const Exposure exposure(directory, manifest.summary.save_id, manifest.table);
  try {
    for (const FileInfo& entry : directory.list()) {
      const bool matches = std::ranges::any_of(patterns, [&](const std::string& pattern) {
        return fnmatch(pattern.c_str(), entry.name.c_str(), 0) == 0;
      });
      if (!matches || !is_exposable_name(entry.name) || exposure.has_entry(entry.name)) continue;
      if (!spared.contains(entry.name)) remove_entries(directory, {&entry, 1});
    }
  } catch (const CheckpointError& error) {
    log_warning(formatted("the files of a replaced checkpoint remain: {}", error.message()));
  }
}

}  // namespace torchcairn
