#include "save/earlier_files.h"

#include <ranges>

#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "format/names.h"
#include "torchcairn/errors.h"

namespace torchcairn {

void check_untouched(const Location& checkpoint, std::span<const FileInfo> listing,
                     std::span<const DataFile> files) {
  std::map<std::string_view, const FileInfo*> by_name;
  for (const FileInfo& entry : listing) by_name[entry.name] = &entry;
  const FileInfo* manifest = by_name[kManifestName];
  for (const DataFile& file : files) {
    const FileInfo* found = by_name[file.name];
    if (found == nullptr) throw CorruptionError((checkpoint / file.name).quoted() + " is missing");
    if (found->size != file.size || (manifest != nullptr && found->modified > manifest->modified))
      throw CorruptionError((checkpoint / file.name).quoted() +
                            " has been written to since its save");
  }
}

EarlierFiles::EarlierFiles(Location checkpoint, const Manifest& manifest)
    : checkpoint_(std::move(checkpoint)) {
  std::vector<std::vector<Extent>> extents = extents_of(manifest);
  for (size_t i = 0; const DataFile& file : manifest.table.files) {
    if (!file.is_torch_file()) by_contents_[file.contents()] = {file, std::move(extents[i])};
    ++i;
  }
  if (checkpoint_.is_on_object_store()) listing_ = checkpoint_.list();
}

std::optional<EarlierFiles> EarlierFiles::of(const Location& checkpoint) {
  std::optional<EarlierFiles> files;
  attempt_reuse([&] { files.emplace(checkpoint, ManifestReader(checkpoint).read_all()); });
  return files;
}

// An object store has checksums of its own, so there only a later write can have done harm.
void EarlierFiles::check(const DataFile& file, const std::vector<Extent>& extents) const {
  checkpoint_.is_on_object_store() ? check_untouched(checkpoint_, listing_, {&file, 1})
                                   : FileCopy{file, extents, kMiB}.check(checkpoint_ / file.name);
}

void EarlierFiles::check_all() const {
  for (const auto& [file, extents] : std::views::values(by_contents_)) check(file, extents);
}

// Without the check, one flipped bit would spread to every later step, and leave none to fall back
// to.
bool EarlierFiles::pass_on(const std::string& contents, const Location& place) const {
  const auto found = by_contents_.find(contents);
  if (found == by_contents_.end()) return false;
  const auto& [file, extents] = found->second;
  bool is_there = false;
  attempt_reuse([&] {
    check(file, extents);
    is_there = place.fs().copy((checkpoint_ / file.name).path(), place.path());
  });
  return is_there;
}

void attempt_reuse(const std::function<void()>& work) {
  try {
    work();
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError& error) {
    log_warning(formatted("writing unchanged data again, because {}", error.message()));
  }
}

}  // namespace torchcairn
