#include "restore/library_files.h"

#include "base/language.h"
#include "base/text.h"
#include "format/assets.h"
#include "format/exposure.h"
#include "format/hash.h"
#include "format/names.h"
#include "storage/stale_caches.h"

namespace torchcairn {
namespace {

[[noreturn]] void refuse_as_changed(const Location& checkpoint, const std::string& name,
                                    std::string_view other_way) {
  throw ConflictError(formatted(
      "{} holds two checkpoints: {} has been changed since the save. To take the files as "
      "they are now, delete manifest.pb and all that starts with 20 hexadecimal digits{}",
      checkpoint.quoted(), quote(name), other_way));
}

// A file with another size and another start has been written anew through its link, and is not
// merely damaged.
void check_not_written_over(const Location& checkpoint, const DataFile& file) {
  const Location stored = checkpoint / file.name;
  const FileInfo found = stored.stat().value_or(FileInfo());
  if (found.size > 0 && found.size != file.size &&
      hash_of(read_range(*stored.open(), 0, file.header_size)) != file.header_hash)
    refuse_as_changed(checkpoint, file.exposed_as, "");
}

bool holds_state(std::string_view name) {
  return !name.ends_with("config.json") && !name.ends_with(".md") && name != "training_args.bin";
}

// A callback may have had the library write the same weights again.
bool is_written_again(const Location& checkpoint, const std::string& name, NativeSource& source,
                      const FileRequest& request) {
  const auto file = std::ranges::find(source.files(), name, &DataFile::exposed_as);
  return file != source.files().end() && !file->is_torch_file() && request.are_alike &&
         request.are_alike(checkpoint / name, checkpoint / file->name);
}

// A copy that was made without its folders has only those at the top.
void check_assets(const Location& checkpoint, NativeSource& source) {
  const bool has_originals =
      (checkpoint / assets_name(source.summary().save_id)).stat().has_value();
  for (const AssetFile& asset : source.assets()) {
    if (has_originals)
      source.stream_asset(asset, [](auto) {});
    else if (holds_state(asset.name))
      check_asset_file(checkpoint, asset);
  }
}

void check_top_unchanged(const Location& checkpoint, NativeSource& source,
                         const FileRequest& request) {
  for (uint32_t file = 0; file < source.files().size(); ++file) {
    if (source.files()[file].exposed_as.empty()) continue;
    check_not_written_over(checkpoint, source.files()[file]);
    source.open(file);  // Or its damage would look like a change to its other name.
  }
  for (const std::string& name : changed_exposed_files(checkpoint)) {
    if (holds_state(name) && !is_written_again(checkpoint, name, source, request))
      refuse_changed_file(checkpoint, name);
  }
}

// Nothing if an earlier call has put it there.
std::optional<Location> place_for(const FileRequest& request, const std::string& name) {
  const Location place = Location::resolve(request.folder) / name;
  make_directories(place.directory());
  return place.stat() ? std::nullopt : std::optional(place);
}

}  // namespace

void refuse_changed_file(const Location& checkpoint, const std::string& name) {
  refuse_as_changed(checkpoint, name,
                    ". To take it as it was saved, delete that file and call torchcairn.expose()" +
                        spelt("", " in Python"));
}

ShownFiles copy_library_files(const Location& checkpoint, const FileRequest& request,
                              bool is_sound) {
  NativeSource source(checkpoint);
  for (const AssetFile& asset : source.assets()) {
    const std::optional<Location> place = place_for(request, asset.name);
    if (!place) continue;
    const auto out = place->fs().write(place->path(), WriteMode::kCreate);
    source.stream_asset(asset, [&](std::string_view part) {
      const Bytes bytes = bytes_of(part);
      out->append({&bytes, 1});
    });
    out->finish();
  }
  for (uint32_t file = 0; request.wants_data && file < source.files().size(); ++file) {
    const DataFile& data = source.files()[file];
    const Location stored = checkpoint / data.name;
    const auto place = data.exposed_as.empty() ? std::nullopt : place_for(request, data.exposed_as);
    if (place && !(is_sound && stored.fs().link(stored.path(), place->path())))
      source.copy_of(file).write(*source.open(file)->file, stored, *place);
  }
  return {request.folder, source.summary()};
}

ShownFiles show_library_files(const Location& checkpoint, const FileRequest& request,
                              GroupOperation operation) {
  ShownFiles shown;
  operation.all(Round::kLast, [&] {
    if (operation.rank() > 0) await_visible(checkpoint / kManifestName);
    if (!checkpoint.path().starts_with('/')) {
      shown = copy_library_files(checkpoint, request, /*is_sound=*/false);
      return;
    }
    NativeSource source(checkpoint);
    shown = {checkpoint.path(), source.summary()};
    if (operation.rank() > 0) return;
    check_assets(checkpoint, source);
    check_top_unchanged(checkpoint, source, request);
    // People delete these two to have transformers begin a new schedule. If its own state is gone
    // too, a copy has broken off.
    const std::set<std::string> deletable = {"optimizer.pt", "scheduler.pt"};
    expose(checkpoint,
           (checkpoint / "trainer_state.json").stat() ? deletable : std::set<std::string>());
  });
  return shown;
}

}  // namespace torchcairn
